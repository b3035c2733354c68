"""Thinking through HTTP, with a template that lets the model open the block and one that opens it itself."""

import pytest
from server.chats import THINK, answer_in, ask, real_model, taking, tool, written
from server.conftest import _serve_toy
from server.harness import CHAT, HELLO
from server.puppet import rendered

LEVEL = taking(level={"enum": [1, 2, 3]})
WRONG, RIGHT = (written("hermes", ("f", {"level": level})) for level in (752, 2))
CALLS = [("f", {"level": 2})]


@pytest.fixture(
    scope="module",
    params=[("qwen3", "special"), ("qwen3_thinking_2507", "added"), ("qwen3", "spelled")],
    ids="-".join,
)
def _thinker(request, tmp_path_factory):
    template, kind = request.param
    model = real_model(template, **({} if kind == "spelled" else {kind: THINK}))
    with _serve_toy(tmp_path_factory.mktemp("toy"), model) as client:
        client.opening = "<think>\n" if template == "qwen3" else ""
        yield client


@pytest.fixture
def thinker(_thinker):
    _thinker.puppet.reset()
    return _thinker


def thinking(thinker, answer, thought="Task: {75}"):
    return f"{thinker.opening}{thought}\n</think>\n\n{answer}"


def test_thinking_comes_under_both_names_and_the_answer_keeps_its_indent(thinker):
    assert ask(thinker, thinking(thinker, "    x = 1")) == ("Task: {75}", "    x = 1", [])
    message = thinker.post(CHAT, messages=HELLO)["choices"][0]["message"]
    assert message["reasoning_content"] == message["reasoning"]


def test_stop_strings_apply_to_the_answer(thinker):
    assert ask(thinker, thinking(thinker, "Yes. Task: more"), stop=["Task:"]) == ("Task: {75}", "Yes. ", [])


def test_it_thinks_and_then_the_schema_holds(thinker):
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    for body in {"response_format": answer_in(LEVEL)}, {"response_format": answer_in(LEVEL), **on}:
        assert ask(thinker, thinking(thinker, '{"level": 752}'), **body) == ("Task: {75}", '{"level": 2}', [])
    for body in (
        {"tools": [tool("f", LEVEL)], "tool_choice": "required"},
        {"tools": [tool("f", LEVEL, strict=True)]},
    ):
        assert ask(thinker, thinking(thinker, WRONG), **body) == ("Task: {75}", "", CALLS)


def test_a_call_that_ends_unclosed_thinking_is_made_and_checked(thinker):
    for strict in False, True:
        tools = [tool("f", LEVEL, strict=strict)]
        assert ask(thinker, f"{thinker.opening}I will look.\n{RIGHT}", tools=tools) == (
            "I will look.",
            "",
            CALLS,
        )
    thinker.puppet.say(f"{thinker.opening}I will look.\n{WRONG}")
    assert "enum" in thinker.post(CHAT, 422, messages=HELLO, tools=tools)["error"]["message"]


def test_a_budget_closes_the_thinking(thinker):
    script = thinking(thinker, "Hello", thought="1234567890")
    reasoning, content, _ = ask(thinker, script, thinking_token_budget=4)
    assert (reasoning, content) == ("123" if thinker.opening else "1234", "Hello")
    assert ask(thinker, script, thinking_token_budget=-1)[0] == "1234567890"
    thinker.post(CHAT, 400, messages=HELLO, thinking_token_budget=-2)


def test_reasoning_that_is_not_included_shows_nowhere(thinker):
    assert ask(thinker, thinking(thinker, "Hello"), include_reasoning=False) == ("", "Hello", [])
    body = {"messages": HELLO, "include_reasoning": False, "logprobs": True, "return_token_ids": True}
    choice = thinker.post(CHAT, **body)["choices"][0]
    spelled = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert spelled == thinker.puppet.tokenizer.decode(choice["token_ids"])
    assert spelled.removeprefix("<think") == "Hello</s>"  # a spelled tag is known only once it is whole


def test_where_the_prompt_has_closed_the_block_the_schema_holds_at_once(start):
    client = start(model=real_model("qwen3", added=THINK))
    for off in {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}:
        assert rendered(client, messages=HELLO, **off).prompt.endswith("</think>\n\n")
        reply = ask(client, '<think>{"level": 752}', response_format=answer_in(LEVEL), **off)
        assert reply == ("", '{"level": 2}', [])


def test_a_stop_string_that_cuts_an_answer_short_is_a_schema_miss(thinker):
    thinker.puppet.say(thinking(thinker, '{"level": 2}'))
    for stop in "level", "</think>":
        reply = thinker.post(CHAT, 422, messages=HELLO, response_format=answer_in(LEVEL), stop=stop)
        assert reply["error"]["code"] == "schema_miss"
