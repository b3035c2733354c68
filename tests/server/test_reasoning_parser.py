"""What the reply parser makes of thinking, and of Harmony's channels."""

import pytest
from server.parsing_rig import BEGUN, FORMATS, MAYBE, Parsed, parse
from server.reply_texts import ANNOUNCED, BOTH, HERMES_G, NEXT, THOUGHT

from legato.engine.prompts.conventions import GEMMA, GRANITE, HARMONY
from legato.engine.prompts.messages import ToolCall
from legato.engine.thinking import Thinking


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (MAYBE, "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (MAYBE, "<think>\nHm.\n</think>\n\n    code\n", "Hm.", "    code\n"),
        (MAYBE, "<think>\n\n</think> Yes.", "", "Yes."),
        (MAYBE, "<think>Cut sho", "Cut sho", ""),
        (MAYBE, " Write <think> tags", "", " Write <think> tags"),
        (MAYBE, f"<think>{HERMES_G}\n</think>No.", HERMES_G, "No."),
        (MAYBE, f"<think>Say {HERMES_G}\nor not", f"Say {HERMES_G}\nor not", ""),
        (MAYBE, f"<think>```\n{HERMES_G}", f"```\n{HERMES_G}", ""),
        (BEGUN, "Hm.</think>Yes.</think>", "Hm.", "Yes.</think>"),
        (BEGUN, " and so</think>Yes.", " and so", "Yes."),
        (Thinking("[THINK]", "[/THINK]"), "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        (GEMMA, "<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes."),
        (GRANITE, "Here's my thought process:\nHm. Here is my response: Yes.", "Hm.", "Yes."),
        (GRANITE, "Here is my thought process:\nHm.\nHere's my response:\nYes.", "Hm.", "Yes."),
        (GRANITE, "Here is my response: Yes.", "", "Here is my response: Yes."),
        (None, "<think>Hm.</think>", "", "<think>Hm.</think>"),
    ],
)
def test_thinking(thinking, text, reasoning, content):
    assert parse(text, "hermes", thinking) == Parsed(reasoning, content, [])


@pytest.mark.parametrize("name", ANNOUNCED)
@pytest.mark.parametrize(("thinking", "opening"), [(MAYBE, "<think>\n"), (BEGUN, "")])
def test_calls_may_end_thinking_that_never_closes(name, thinking, opening):
    calls = FORMATS[name].write(BOTH)
    thought = f"Perhaps {calls}.\nI will look."
    assert parse(f"{opening}{thought}\n{calls}\n", name, thinking) == Parsed(thought, "", BOTH)


def test_a_call_stays_a_thought_if_the_reply_is_cut_off_there():
    thought = f"Should I run\n{HERMES_G}"
    assert parse(thought, "hermes", BEGUN, cut_off=True) == Parsed(thought, "", [])


@pytest.mark.parametrize("name", ANNOUNCED)
@pytest.mark.parametrize("value", ["</think>", "Close it so:\n</think>\n\nand answer."])
def test_a_call_in_the_thinking_may_hold_its_closer(name, value):
    calls = [ToolCall("f", {"a": value, "count": 1})]
    text = f"I will look.\n{FORMATS[name].write(calls)}"
    assert parse(text, name, BEGUN) == Parsed("I will look.", "", calls)
    assert parse(f"{text}\n</think>No.", name, BEGUN) == Parsed(text, "No.", [])


@pytest.mark.parametrize("name", ANNOUNCED)
def test_a_draft_that_the_model_gives_up_does_not_hold_the_closer(name):
    calls = [ToolCall("f", {"a": "draft", "b": "y"})]
    call = FORMATS[name].write(calls)
    for draft in call.partition("aft")[0], call:
        assert parse(f"{draft}\n</think>\n\nNo.", name, BEGUN) == Parsed(draft, "No.", [])
        assert parse(f"{draft}\n</think>\n\nSo:\n{call}", name, BEGUN) == Parsed(draft, "So:", calls)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=f",
    ],
)
def test_harmony_calls(header):
    call = f'{header}<|message|>{{"count":1}}'
    assert parse(call, "openai", HARMONY) == Parsed("", "", BOTH[:1])
    text = (
        f"{THOUGHT}<|channel|>commentary<|message|>Sure.{NEXT}{call}{NEXT} to=functions.g<|message|><|call|>"
    )
    assert parse(text, "openai", HARMONY) == Parsed("Hm.", "Sure.", BOTH)


@pytest.mark.parametrize("name", ["openai", None])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>  Yes.\n", "Hm.", "  Yes.\n"),
        (f"{THOUGHT * 2}<|channel|>final <|constrain|>json<|message|>{{}}", "Hm.\nHm.", "{}"),
        (
            f"<|channel|>commentary<|message|>So.{NEXT}{THOUGHT}<|channel|>final<|message|>Yes.",
            "Hm.",
            "So.\nYes.",
        ),
        ("Yes.", "", "Yes."),
        ("<|channel|>final Yes.", "", "<|channel|>final Yes."),
        (f"{THOUGHT}to=python<|message|>1+1", "Hm.", "to=python<|message|>1+1"),
    ],
)
def test_harmony_text(name, text, reasoning, content):
    assert parse(text, name, HARMONY) == Parsed(reasoning, content, [])


def test_a_harmony_header_that_is_cut_off_is_no_content():
    for size in range(len(NEXT) - len("<|end|><|start|>") + 1):
        assert parse(THOUGHT[: len(THOUGHT) - size], "openai", HARMONY, cut_off=True) == Parsed("Hm.")


def test_a_fence_in_the_thinking_ends_with_it():
    assert parse(f"<think>```\n</think>{HERMES_G}", "hermes") == Parsed("```", "", BOTH[1:])
