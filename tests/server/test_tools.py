"""Tool calls and thinking, from the chat template to the reply."""

import json

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from server.harness import CHAT, HELLO
from server.puppet import rendered
from toy_text import TEMPLATE

from legato.server.parsing.call_schema import call_schema

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
CALL = '{"name": "f", "arguments": {"a": "é"}}'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=a>\né\n</parameter>\n</function>\n</tool_call>"


def model_with(hint, special=()):
    """Its template shows the tools and the thinking switch, and has `hint` in a comment."""
    shown = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ enable_thinking }}"
    return {"template": f"{shown}{{# {hint} #}}{TEMPLATE}", "special": special}


@pytest.mark.parametrize("special", [False, True], ids=["spelled", "special"])
@pytest.mark.parametrize(
    ("hint", "markers", "reply"),
    [
        ("<tool_call>", ["<tool_call>", "</tool_call>"], f"<tool_call>\n{CALL}\n</tool_call>"),
        ("<tool_call><parameter=", ["<tool_call>", "</tool_call>"], XML_CALL),
        ("Environment: ipython", ["<|python_tag|>"], f"<|python_tag|>{CALL}"),
        ("<|tool_call|>", ["<|tool_call|>"], f"<|tool_call|>[{CALL}]"),
    ],
    ids=["hermes", "qwen3_xml", "llama3_json", "granite"],
)
def test_the_template_picks_the_format(start, hint, markers, reply, special):
    client = start(model=model_with(hint, markers if special else ()))
    client.puppet.say(f"Hello<unk> world\n{reply}")
    function = {"name": "f", "arguments": '{"a": "é"}'}

    choice = client.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "Hello world")
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [function]

    parts = [chunk["choices"][0] for chunk in client.stream(CHAT, messages=HELLO, tools=TOOLS)]
    calls = [call for part in parts for call in part["delta"].get("tool_calls", ())]
    assert [(call["index"], call["function"]) for call in calls] == [(0, function)]
    assert parts[-1]["finish_reason"] == "tool_calls"


def test_an_unknown_format_is_refused_until_the_flag_names_it(toy, start):
    assert "--tool-call-parser" in toy.post(CHAT, 400, messages=HELLO, tools=TOOLS)["error"]["message"]
    client = start(tool_call_parser="hermes")
    client.puppet.say(f"<tool_call>{CALL}</tool_call>" * 2)
    for parallel, count in [(True, 2), (False, 1)]:
        reply = client.post(CHAT, messages=HELLO, tools=TOOLS, parallel_tool_calls=parallel)
        message = reply["choices"][0]["message"]
        assert (message["content"], len({call["id"] for call in message["tool_calls"]})) == (None, count)


def test_tool_choice_decides_which_tools_the_model_sees(start):
    client = start(model=model_with("<tool_call>"))
    only_g = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    for choice, shown in [("auto", "[f][g]<s>"), ("none", "<s>"), (only_g, "[g]<s>")]:
        assert rendered(client, messages=HELLO, tools=TOOLS, tool_choice=choice).prompt.startswith(shown)


def test_a_template_that_drops_earlier_calls_gets_them_as_text(start):
    template = "{# <|tool_call|> #}{% for message in messages %}{{ message.content }}{% endfor %}"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    assert rendered(start(model={"template": template}), messages=messages).prompt == f"<|tool_call|>[{CALL}]"


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")], ids=["spelled", "special"])
def test_thinking_comes_under_both_names(start, special):
    client = start(model=model_with("</think>", special))
    client.puppet.say("<think>\nthe cat\n</think>\n\nHello")
    expected = {"reasoning": "the cat", "reasoning_content": "the cat", "content": "Hello"}
    message = client.post(CHAT, messages=HELLO)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in client.stream(CHAT, messages=HELLO)]
    assert {key: message[key] for key in expected} == expected
    assert {key: "".join(delta.get(key, "") for delta in deltas) for key in expected} == expected


def test_a_prompt_may_open_the_thinking(start):
    client = start(model={"template": TEMPLATE + "{# </think> #}<think>\n"})
    client.puppet.say("cat</think>Hello")
    message = client.post(CHAT, messages=HELLO)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("cat", "Hello")


def test_structured_output_and_no_effort_turn_thinking_off(start):
    client = start(model=model_with("</think>"))
    structured = {"messages": HELLO, "response_format": {"type": "json_object"}}
    assert rendered(client, **structured).prompt.startswith("False")
    assert rendered(client, messages=HELLO, reasoning_effort="none").prompt.startswith("False")
    refusal = client.post(CHAT, 400, **structured, chat_template_kwargs={"enable_thinking": True})
    assert refusal["error"]["code"] == "unsupported_parameter"


def test_each_tool_keeps_its_own_definitions_in_the_schema_of_calls(toy):
    def taking(kind):
        return {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": kind}}}

    schema = call_schema(
        {"f": taking("string"), "g": taking("integer")}, False, or_answer={"type": "boolean"}
    )
    tokenizer = toy.llm.get_tokenizer()

    def allows(value):
        matcher = LLMatcher(
            from_tokenizer(tokenizer), LLMatcher.grammar_from_json_schema(schema), log_level=0
        )
        return matcher.consume_tokens(tokenizer.encode(json.dumps(value), add_special_tokens=False))

    f, g = {"name": "f", "arguments": {"a": "x"}}, {"name": "g", "arguments": {"a": 1}}
    assert [allows(value) for value in ([f], [g], True)] == [True] * 3
    assert [allows(value) for value in ([f | {"name": "g"}], [], [f, g])] == [False] * 3
