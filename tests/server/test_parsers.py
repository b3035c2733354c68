import json
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from legato.server.parsing.names import ToolCallParser
from legato.server.parsing.parser import Parsed, ReplyParser, Thinking
from legato.server.parsing.tool_formats import BARE_LIST, TOOL_FORMATS, ToolCall

TOOLS = {
    "f": {
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "items": {"type": "array"},
        }
    },
    "g": {},
}
F, G = '{"name": "f", "arguments": {"count": 1}}', '{"name": "g"}'
BOTH = [ToolCall("f", {"count": 1}), ToolCall("g", {})]
XML_F = "<tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"
XML_G = "<tool_call><function=g></function></tool_call>"


def parse(pieces, name=None, thinking=Thinking.MAYBE):
    parser = ReplyParser(thinking, BARE_LIST if name == "list" else TOOL_FORMATS.get(name), TOOLS)
    parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
    return Parsed(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [call for part in parts for call in part.calls],
    )


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("hermes", f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Sure."),
        ("hermes", f"<tool_call>{F}</tool_call><tool_call>{G}", ""),
        ("qwen3_xml", f"Sure.\n\n{XML_F}\n{XML_G}", "Sure."),
        ("llama3_json", F.replace("arguments", "parameters") + "; " + G, ""),
        ("llama3_json", f"Sure. <|python_tag|>{F}\n{G}", "Sure."),
        ("granite", f"<|tool_call|>[{F}, {G}]", ""),
        ("granite", f"<tool_call> [\n{F},\n{G}\n]", ""),
        ("granite", f" [{F}, {G}]\nDone.", "Done."),
        ("list", f"[{F},{G}]", ""),
    ],
)
def test_calls(name, text, content):
    assert parse([text], name) == parse(text, name) == Parsed("", content, BOTH)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a < b <tool_ca "),
        ("hermes", 'Cut short:\n<tool_call>{"name": "f", "argu'),
        ("hermes", '<tool_call>{"name": "unknown"}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["f"]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"count": NaN}}</tool_call>'),
        ("hermes", r'<tool_call>{"name": "f", "arguments": {"text": "\ud800"}}</tool_call>'),
        pytest.param("hermes", '<tool_call>{"a": ' + "[" * 5000 + "]" * 5000 + "}", id="deep"),
        ("qwen3_xml", "<tool_call><function=f><parameter=text>cut"),
        ("llama3_json", ' {"name": "Ada", "born": 1815} is the answer'),
        ("granite", "[1] Ada"),
        (None, f"<tool_call>{F}</tool_call>"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert parse([text], name) == parse(text, name) == Parsed("", text, [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("text", "  two\nlines\n", "  two\nlines\n"),
        ("count", "7", 7),
        ("count", "many", "many"),
        ("flag", "True", True),
        ("note", "null", None),
        ("note", "12", "12"),
        ("items", '[1, {"a": "</function>"}]', [1, {"a": "</function>"}]),
    ],
)
def test_xml_parameters_take_their_type_from_the_schema(key, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parse(reply, "qwen3_xml").calls == [ToolCall("f", {key: value})]


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.MAYBE, "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (Thinking.MAYBE, "<think>Cut sho", "Cut sho", ""),
        (Thinking.MAYBE, " Write <think> tags", "", " Write <think> tags"),
        (Thinking.MAYBE, f"<think><tool_call>{G}</think>No.", f"<tool_call>{G}", "No."),
        (Thinking.BEGUN, "Hm.</think>Yes.", "Hm.", "Yes."),
        (Thinking.NEVER, "<think>Hm.</think>", "", "<think>Hm.</think>"),
    ],
)
def test_thinking(thinking, text, reasoning, content):
    assert parse(text, "hermes", thinking) == Parsed(reasoning, content, [])


def test_text_is_held_only_while_it_may_lead_to_a_marker():
    parser = ReplyParser(Thinking.MAYBE, TOOL_FORMATS["hermes"], TOOLS)
    pieces = ["<", "b> a ", "<tool", "s>"]
    assert [parser.feed(piece).content for piece in pieces] == ["", "<b> a", "", " <tools>"]


FRAGMENTS = st.sampled_from([
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function=f>",
    "</function>", "<parameter=text>", "</parameter>", F, G, XML_F, f"<tool_call>{F}", f"[{F}]", "<tool",
    *'{}[]",;\\<> \né',
])  # fmt: skip
TEXTS = st.lists(FRAGMENTS, max_size=14).map("".join)


@pytest.mark.parametrize("name", [*TOOL_FORMATS, "list", None])
@settings(max_examples=300)
@given(text=TEXTS, cuts=st.lists(st.integers(0, 200)), thinking=st.sampled_from(Thinking))
def test_any_split_gives_the_same_as_the_whole(name, text, cuts, thinking):
    edges = [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    assert parse(pieces, name, thinking) == parse(text, name, thinking) == parse([text], name, thinking)


@pytest.mark.parametrize(
    ("name", "form"),
    [("hermes", "<tool_call>{}</tool_call>"), ("llama3_json", "{}"), ("granite", "<|tool_call|>[{}]")],
)
@given(value=TEXTS | st.text())
def test_an_argument_may_hold_any_text(name, form, value):
    reply = form.format(json.dumps({"name": "f", "arguments": {"text": value}}))
    assert parse(reply, name) == Parsed("", "", [ToolCall("f", {"text": value})])


def test_the_command_line_offers_every_format():
    assert set(get_args(ToolCallParser)) == {"auto", "none", *TOOL_FORMATS}
