"""The chat formats of Qwen3.5, Gemma, gpt-oss and Phi-4 through HTTP, each found from its template alone."""

import pytest
from server.chats import MARKERS, THINK, answer_in, ask, real_model, taking, tool, written
from server.conftest import _serve_toy
from server.harness import CHAT, HELLO
from server.puppet import rendered

from legato import SamplingParams, StructuredOutputsParams
from legato.engine.prompts.conventions import GEMMA, HARMONY

LEVEL = taking(level={"enum": [1, 2, 3]})
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
GEMMA_TOKENS = [*MARKERS["gemma4"], *GEMMA.markers, "<turn|>", "<|tool_response>"]
# By template: the format, its special tokens, and what the model writes before a call and before an answer.
FAMILIES = {
    "qwen3_5_think": ("qwen3_xml", THINK + MARKERS["qwen3_xml"], "Hm.\n</think>\n\n", ""),
    "gemma4_v10": ("gemma4", GEMMA_TOKENS, "<|channel>thought\nHm.\n<channel|>", ""),
    "gptoss": ("openai", [*HARMONY.markers, "<|call|>", "<|return|>"], f"{HARMONY.opener}Hm.{NEXT}", FINAL),
    "gemma3": ("gemma3", [], "", ""),
    "phi4_mini": ("phi4_mini_json", MARKERS["phi4_mini_json"], "", ""),
}
TURN_ENDS = {"gemma4_v10": "<|tool_response>", "gptoss": "<|call|>"}
ON = {"reasoning_effort": "high"}


@pytest.fixture(scope="module", params=FAMILIES)
def _family(request, tmp_path_factory):
    name, special, thought, header = FAMILIES[request.param]
    with _serve_toy(tmp_path_factory.mktemp("toy"), real_model(request.param, special=special)) as client:
        client.template, client.reasoning = request.param, "Hm." if thought else ""
        client.calling = lambda level: thought + written(name, ("f", {"level": level}))
        client.answering = lambda text: thought + header + text
        yield client


@pytest.fixture
def family(_family):
    _family.puppet.reset()
    return _family


only_harmony = pytest.mark.parametrize("_family", ["gptoss"], indirect=True)


def test_a_tool_loop(family):
    body = {"tools": [tool("f", LEVEL)], **ON}
    end = TURN_ENDS.get(family.template, "")
    script = family.calling(752) + (f"{end}a result that it makes up" if end else "")
    assert ask(family, script, **body) == (family.reasoning, "", [("f", {"level": 752})])
    message = family.post(CHAT, messages=HELLO, **body)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Cooler now"}
    body["messages"] = [*HELLO, message, result]
    prompt = rendered(family, **body).prompt
    assert all(text in prompt for text in ("A tool", family.reasoning, "752", "Cooler now"))
    assert ask(family, family.answering("Done."), **body) == (family.reasoning, "Done.", [])


def test_strict_and_forced_calls_keep_their_schema(family):
    strict = {"tools": [tool("f", LEVEL, strict=True)], **ON}
    forced = {"tools": [tool("f", LEVEL)], "tool_choice": "required", **ON}
    for body in strict, forced, {**strict, "response_format": answer_in(LEVEL)}:
        assert ask(family, family.calling(752), **body) == (family.reasoning, "", [("f", {"level": 2})])
    assert ask(family, family.answering("No 752."), **strict) == (family.reasoning, "No 752.", [])


@pytest.mark.parametrize("_family", ["gemma4_v10"], indirect=True)
def test_gemma_writes_a_unions_tag_and_a_constant_that_holds_its_quote(family):
    pets = [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in ("cat", "dog")]
    for schema, script, value in (
        ({"oneOf": pets}, '{}kind:<|"|>dog<|"|>}', {"kind": "dog"}),
        ({"const": '<|"|>'}, r'"<|\"|>"', '<|"|>'),
    ):
        tools = [tool("f", taking(x=schema), strict=True)]
        _, _, calls = ask(family, f"<|tool_call>call:f{{x:{script}}}<tool_call|>", tools=tools)
        assert calls == [("f", {"x": value})]


def test_a_schema_and_stop_strings_apply_to_the_answer(family):
    for tools in [], [tool("f", LEVEL)]:
        body = {"response_format": answer_in(LEVEL), "tools": tools, **ON}
        assert ask(family, family.answering('{"level": 752}'), **body) == (
            family.reasoning,
            '{"level": 2}',
            [],
        )
    stops = ["Hm", "assistant", "final"]
    assert ask(family, family.answering("Yes, finally"), stop=stops, **ON) == (family.reasoning, "Yes, ", [])


@only_harmony
def test_harmony_keeps_a_schema_under_whatever_header_the_model_wants(family):
    script = family.answering('{"level": 752}').replace("final", "final <|constrain|>json")
    family.puppet.say(script, script)
    message = family.post(CHAT, messages=HELLO, response_format=answer_in(LEVEL))["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", '{"level": 2}')


@only_harmony
@pytest.mark.parametrize("start", ["", "<|start|>assistant"])
def test_harmony_makes_a_call_whose_message_before_was_never_ended(family, start):
    call, made, tools = (
        start + written("openai", ("f", {"level": 1})),
        [("f", {"level": 1})],
        [tool("f", LEVEL)],
    )
    assert ask(family, f"{HARMONY.opener}Hm.{call}", tools=tools) == ("Hm.", "", made)
    assert ask(family, family.answering(f"So.{call}"), tools=tools) == ("Hm.", "So.", made)
    for shown in f"```\n{call}\n```", "A <|channel|> or <|start|> opens a header.":
        assert ask(family, family.answering(shown), tools=tools) == ("Hm.", shown, [])


@only_harmony
def test_harmony_takes_an_effort_and_a_budget(family):
    assert "Reasoning: high" in rendered(family, messages=HELLO, **ON).prompt
    script = family.answering("Yes.").replace("Hm.", "1234567890")
    assert ask(family, script, thinking_token_budget=4) == ("1234", "Yes.", [])
    body = {"messages": HELLO, "thinking_token_budget": 4, "tools": [tool("f", LEVEL)], "max_tokens": 60}
    family.puppet.say(f"{HARMONY.opener}1234{NEXT}{script}")
    assert family.post(CHAT, **body)["choices"][0]["message"]["reasoning"] == "1234"


@only_harmony
def test_reasoning_that_is_not_included_shows_in_no_later_analysis(family):
    family.puppet.say(f"{HARMONY.opener}12{NEXT}{HARMONY.opener}34{NEXT}{FINAL}Yes.")
    body = {"messages": HELLO, "tools": [tool("f", LEVEL)], "include_reasoning": False, "logprobs": True}
    (choice,) = family.post(CHAT, **body)["choices"]
    spelled = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert (choice["message"]["content"], "Yes." in spelled, set("1234") & set(spelled)) == (
        "Yes.",
        True,
        set(),
    )


@only_harmony
def test_the_engine_alone_knows_harmony(family):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=LEVEL))
    request = family.llm.chat_request(HELLO, params)
    assert (request.thinking.closer, request.markers) == (HARMONY.closer, set(HARMONY.markers))
    header = request.prompt_token_ids[request.generation_prompt_start :]
    assert family.puppet.tokenizer.decode(header) == "<|start|>assistant"
    ends = family.puppet.tokenizer.convert_ids_to_tokens(sorted(request.end_tokens))
    assert ends == ["</s>", "<|call|>", "<|return|>"]
