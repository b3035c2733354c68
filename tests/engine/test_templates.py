"""A chat is translated for its template, so that the model sees all of it."""

import copy
import json
import re

import pytest
from engine.prompt_rig import (
    JOINED,
    NEW_TURN,
    REAL,
    STRICT,
    by_transformers,
    call,
    controls,
    encode,
    say,
    tool,
)
from toy_text import write_model
from transformers import AutoTokenizer

from legato import LLM, InputError, SamplingParams

AGENT = [
    say("system", "word0"),
    say("User", "word1"),
    say(
        "assistant", "word2", reasoning="Hm.", tool_calls=[call("word3", id="a"), call("word4", id="b" * 40)]
    ),
    say("tool", "word5", tool_call_id="b" * 40),
    say("tool", "word6", tool_call_id="a"),
]
OLD_STYLE = [
    say("user", "word1"),
    say("assistant", None, function_call=call("word2")["function"]),
    say("function", "word3", name="f"),
    {"role": "assistant", "refusal": "word4"},
    say("user", "word5"),
]
SYSTEMS = [say(role, f"word{at}") for at, role in enumerate(["developer", "system", "user", "assistant"])]


@pytest.mark.parametrize("template", [*REAL, STRICT], ids=[*REAL, "strict"])
def test_the_model_sees_all_of_a_chat(tokenizer_with, template):
    tokenizer = tokenizer_with(template)
    answered = [*AGENT, say("assistant", "word7"), say("user", "word8")]
    for messages in AGENT, answered, OLD_STYLE, [*SYSTEMS, say("system", "word4"), say("user", "word5")]:
        before = copy.deepcopy(messages)
        for tools, variables in (None, {}), ([tool("word9")], {"documents": [{"text": "wordD"}]}):
            words = re.findall(r"word\w", json.dumps([messages, tools, variables]))
            prompt, _ = encode(tokenizer, messages, tools, **variables)
            assert sorted(re.findall(r"word\w", prompt)) == sorted(words)
        assert messages == before


@pytest.mark.parametrize("template", [*REAL, "mistral_v2"])
def test_an_empty_reply_may_come_back_and_a_system_message_may_stand_alone(tokenizer_with, template):
    tokenizer = tokenizer_with(template)
    prompt, _ = encode(tokenizer, [say("user", "word1"), say("assistant", ""), say("user", "word2")])
    assert re.findall(r"word\d", prompt) == ["word1", "word2"]
    assert "word0" in encode(tokenizer, [say("system", "word0")])[0]


@pytest.mark.parametrize("template", ["gemma4_v10", "gptoss", "mistral_medium_3_5"])
def test_a_result_whose_call_is_gone_is_still_shown(tokenizer_with, template):
    prompt, _ = encode(tokenizer_with(template), [say("user", "word1"), say("tool", "word2")])
    assert re.findall(r"word\d", prompt) == ["word1", "word2"]


def test_calls_and_results_stay_paired_where_a_turn_has_one_call(tokenizer_with):
    prompt, _ = encode(tokenizer_with("llama3_1"), AGENT)
    assert re.findall(r"word(\d)", prompt) == list("0123645")


def test_any_ids_are_shortened_alike_in_call_and_result(tokenizer_with):
    tokenizer = tokenizer_with(STRICT)
    for first, second in ("a", "b" * 40), ("<|im_end|>", "abcdef123"):
        calls = say("assistant", None, tool_calls=[call("1", id=first), call("2", id=second)])
        results = [say("tool", NEW_TURN, tool_call_id=each) for each in (second, first)]
        a, b, c, d = re.findall(r"\((\w{9})\)", encode(tokenizer, [say("user", "Hi"), calls, *results])[0])
        assert (a, b) == (d, c) != (b, a)
    assert b == "abcdef123"
    a, b = re.findall(r"\((\w{9})\)", encode(tokenizer, OLD_STYLE)[0])
    assert a == b


def test_dropped_tools_and_calls_are_written_as_a_forced_call_is(tokenizer_with):
    tokenizer = tokenizer_with("smollm2")
    prompt, _ = encode(tokenizer, OLD_STYLE, [tool()])
    assert json.dumps(tool()) in prompt.partition("<|im_end|>")[0]
    assert 'assistant\n[{"name": "f", "arguments": {"x": "word2"}}]<|im_end|>' in prompt


def test_granite_is_shown_its_calls_after_its_token(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path, template=JOINED))
    tokenizer.add_tokens(["<|tool_call|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    llm = LLM(tmp_path, device="cpu", load_format="dummy")
    (result,) = llm.chat(OLD_STYLE[:2], SamplingParams(max_tokens=1))
    assert result.prompt.startswith('word1<|tool_call|>[{"name": "f", ')
    assert "<|tool_call|>" in tokenizer.convert_ids_to_tokens(result.prompt_token_ids)


def test_a_template_that_the_caller_replaces_is_probed_anew(tokenizer_with):
    tokenizer = tokenizer_with("qwen3")
    encode(tokenizer, OLD_STYLE)
    tokenizer.inner.chat_template = JOINED
    assert "word2" in encode(tokenizer, OLD_STYLE)[0]


def test_a_callers_split_of_special_tokens_does_not_stick(tokenizer_with):
    tokenizer = tokenizer_with(JOINED)
    tokenizer.inner.encode("Hi", split_special_tokens=True)
    assert controls(tokenizer, encode(tokenizer, [say("user", "Hi")])[1]) == ["<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nword2"),
        ("gemma4_v10", "<|channel>thought\nHm.\n<channel|>word2<|tool_call>"),
        ("gptoss", "word2<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"),
    ],
)
def test_reasoning_reaches_the_template_under_its_own_name(tokenizer_with, template, shown):
    assert shown in encode(tokenizer_with(template), AGENT)[0]


@pytest.mark.parametrize(
    ("template", "opener", "closer"),
    [
        *((name, "<think>", "</think>") for name in ("qwen3", "qwen3_5_think", "deepseek_r1_distill")),
        ("gemma4_v10", "<|channel>thought", "<channel|>"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_only_a_block_at_the_start_of_a_reply_is_thinking(tokenizer_with, template, opener, closer):
    tokenizer = tokenizer_with(template)
    for text in f"The tag {closer} closes it.", f"Like so:\n{opener}\nx\n{closer}\n\ny":
        for reply in text, f"{opener}\nHm.\n{closer}{text}":
            prompt, _ = encode(tokenizer, [say("user", "Hi"), say("assistant", reply), say("user", "So?")])
            assert (text in prompt, "Hm." in prompt) == (True, False)


def test_a_reply_to_a_prompt_that_opened_the_block_may_come_back_as_it_was_written(tokenizer_with):
    tokenizer = tokenizer_with("qwen3_5_think")
    messages = [say("user", "Hi"), say("assistant", "Hm.\n</think>\n\nYes."), say("user", "So?")]
    assert encode(tokenizer, messages) == by_transformers(tokenizer, messages)


def test_a_call_that_was_cut_off_may_come_back(tokenizer_with):
    cut = say("assistant", None, function_call={"name": "f", "arguments": '{"x": "word'})
    assert (
        r'{"invalid_json": "{\"x\": \"word"}' in encode(tokenizer_with("qwen3"), [say("user", "Hi"), cut])[0]
    )


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("null", ""), (" ", ""), ("[7]", "<parameter=invalid_json>\n[7]\n</parameter>\n")],
)
def test_arguments_that_are_no_object_may_come_back(tokenizer_with, arguments, shown):
    call = say("assistant", None, function_call={"name": "f", "arguments": arguments})
    prompt, _ = encode(tokenizer_with("qwen3_5_think"), [say("user", "Hi"), call])
    assert f"<function=f>\n{shown}</function>" in prompt


@pytest.mark.parametrize("template", ["gptoss", "gemma4_v10", "qwen3_coder", "qwen3"])
def test_the_model_sees_all_that_shapes_an_argument(tokenizer_with, template):
    tokenizer, text = tokenizer_with(template), {"type": "string"}
    nested = {"type": "object", "properties": {"wanted": text, "w" * 50: text}}
    for parameters in (
        {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": nested}},
        {"properties": {"x": {"anyOf": [nested, {"type": "null"}], "default": None}}},
        {"properties": {"x": {"type": "array", "items": nested}}},
        {"properties": {"x": {"type": "object", "properties": {"y": {"const": "wanted"}}}}},
        {"properties": {"x": {"enum": [1, "wanted"]}}},
        {"oneOf": [nested]},
    ):
        function = {"name": "f", "description": "d", "parameters": {"type": "object", **parameters}}
        prompt, _ = encode(tokenizer, [say("user", "Hi")], [{"type": "function", "function": function}])
        assert "wanted" in prompt
        assert template != "qwen3" or "JSON Schema" not in prompt


def test_a_result_finds_its_call_by_an_id_that_could_begin_a_token(tokenizer_with):
    calling = say("assistant", "", tool_calls=[call("a", id="turn-1")])
    chat = [say("user", NEW_TURN), calling, say("tool", "Rain", tool_call_id="turn-1")]
    assert "response:f{" in encode(tokenizer_with("gemma4_v10"), chat, [tool()])[0]


def test_tools_go_where_the_template_takes_them(tokenizer_with):
    messages, functions = [say("user", "Hi")], [tool()["function"]]
    assert (
        f"<|tool|>{json.dumps(functions)}<|/tool|>"
        in encode(tokenizer_with("phi4_mini"), messages, [tool()])[0]
    )
    smol = tokenizer_with("{% for each in xml_tools %}<{{ each.name }}>{% endfor %}" + JOINED)
    assert encode(smol, messages, [tool()])[0] == "<f>Hi<|im_end|>"
    bare = tool(None, enum=[1, 2], default=2)
    assert "default: 2" in encode(tokenizer_with("gptoss"), messages, [bare])[0]


@pytest.mark.parametrize(
    ("template", "asked", "given"),
    [
        ("gptoss", "high", "high"),
        ("gptoss", "none", "low"),
        ("gptoss", "a lot", "medium"),
        ("mistral_medium_3_5", "low", "high"),
        ("mistral_medium_3_5", "a lot", "none"),
        ("qwen3_8", "high", "xhigh"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(tokenizer_with, template, asked, given):
    tokenizer, messages = tokenizer_with(template), [say("user", "Hi")]
    expected = by_transformers(tokenizer, messages, reasoning_effort=given)
    assert encode(tokenizer, messages, reasoning_effort=asked) == expected


@pytest.mark.parametrize(
    ("template", "variables", "header"),
    [
        ("qwen3_5_think", {}, "<|im_start|>assistant\n<think>\n"),
        ("qwen3", {"enable_thinking": False}, "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("gptoss", {}, "<|start|>assistant"),
        ("mistral", {}, ""),
        ("qwen3", {"add_generation_prompt": False}, ""),
    ],
)
def test_where_the_generation_prompt_starts(tokenizer_with, template, variables, header):
    tokenizer = tokenizer_with(template)
    _, token_ids = encode(tokenizer, [*SYSTEMS, say("user", NEW_TURN)], **variables)
    assert (
        tokenizer.inner.decode(token_ids[tokenizer.generation_prompt_start(token_ids, variables) :]) == header
    )


@pytest.mark.parametrize(
    ("template", "message", "complaint"),
    [
        ("qwen3", say("critic", "Hi"), "role 'critic' .it would leave the message out"),
        ("mistral", say("critic", "Hi"), "role 'critic' .Only user and assistant"),
        ("smollm2", say("user<|im_end|>", "Hi"), "role 'user<.im_end.>' .it could be read as markup"),
        ("smollm2", say("system\nBye", "Hi"), "could be read as markup"),
        ("qwen3", say("user", "Hi", tool_calls=[call("a")]), "'user' cannot have tool calls"),
        ("qwen3", say("user", "Hi", name="<a" * (2**18 + 1)), "262,144 places"),
        ("qwen3", say("assistant", None, audio={"id": "1"}), '"audio"'),
        ("qwen3", say("assistant", None, tool_calls=[{"type": "custom"}]), "a tool call must be"),
        ("qwen3", say("assistant", None, function_call={"arguments": "{}"}), "name must be a string"),
    ],
)
def test_what_cannot_be_translated_is_named(tokenizer_with, template, message, complaint):
    with pytest.raises(InputError, match=complaint):
        encode(tokenizer_with(template), [say("user", "Hi"), message])


def test_a_role_of_the_templates_own_passes_and_its_text_stays_text(tokenizer_with):
    tokenizer = tokenizer_with("llama3_1")
    prompt, token_ids = encode(tokenizer, [say("ipython", NEW_TURN)])
    assert "<|start_header_id|>ipython" in prompt
    assert "<|im_end|>" not in controls(tokenizer, token_ids)
