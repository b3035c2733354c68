"""Where an XML call's parameters end, and which types they take."""

import json

import pytest
from server.parsing_rig import FORMATS, STRING, TOOLS, Parsed, joined, parse, tools_of
from server.reply_texts import (
    CLOSERS,
    XML_G,
    either,
    p,
    xml,
)

from legato.engine.prompts.messages import ToolCall
from legato.server.parsing.cursor import MAX_LOOKAHEAD
from legato.server.parsing.parser import ReplyParser


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (xml("<parameter=a>\nx\n", p("b", "y")), {"a": "x", "b": "y"}),
        (xml("<parameter=count>\n1\n<parameter=b>\ny\n"), {"count": 1, "b": "y"}),
        ("<function=f>\n<parameter=a>\nx\n</function>", {"a": "x"}),
        (
            "<function=f><parameter=a>x</parameter> <parameter=b>y</parameter></function>",
            {"a": "x", "b": "y"},
        ),
        (xml("<parameter=a>\nx</parameter>\n  ", p("b", "y")), {"a": "x", "b": "y"}),
        (xml("<parameter=a>\nx\n</parameter>", p("b", "y")), {"a": "x", "b": "y"}),
        (xml("<parameter=a>\nx</parameter> <parameter=count>1</parameter>"), {"a": "x", "count": 1}),
        (xml(p("a", "x</parameter><parameter=other>y")), {"a": "x</parameter><parameter=other>y"}),
        (xml("    <parameter=a>\nx\n    </parameter>\n"), {"a": "x"}),
        (xml(p("a", "x\ny"), p("b", "z")).replace("\n", "\r\n"), {"a": "x\r\ny", "b": "z"}),
        (xml(p("a", "x\n<parameter=other>\ny")), {"a": "x\n<parameter=other>\ny"}),
        (xml(p("a", "x"), p("other", "y")), {"a": "x\n</parameter>\n<parameter=other>\ny"}),
        (
            xml(p("a", "x"), p("b", "<parameter=a>\n<parameter=b>")),
            {"a": "x", "b": "<parameter=a>\n<parameter=b>"},
        ),
        (xml(p("a", "see <parameter=b> there")), {"a": "see <parameter=b> there"}),
        (xml(p("count", 1), p("other", "x")), {"count": 1, "other": "x"}),
        (xml(p("a", "x"), p("b", 2), name="g"), {"a": "x", "b": 2}),
    ],
)
def test_an_xml_parameter_opens_if_it_is_declared_and_new(text, arguments):
    parsed = parse(text, "qwen3_xml")
    assert (parsed.content, [call.arguments for call in parsed.calls]) == ("", [arguments])


@pytest.mark.parametrize("then", [[], [ToolCall("f", {"b": "y"})]], ids=["last", "first"])
@pytest.mark.parametrize(
    "value",
    [
        "</parameter>",
        "x\n</parameter>\ny",
        "</parameter><parameter=a>",
        "</function>\n</tool_call>",
        "</function><function=g><parameter=a>",
        f"x{CLOSERS}",
        f"x{CLOSERS}\ny",
        "<function=f>",
        "<tool_call>\n<function=f>\n<parameter=a>\nhalf a call",
        f"Call it so:\n```xml\n{xml(p('x', 1))}\n{XML_G}\n```",
        f"{xml(p('x', 1))}\n{xml(p('x', 2))}",
        "</think>",
        pytest.param(xml(p("x", 1)) + "w" * MAX_LOOKAHEAD, id="a call, and a long way on"),
        pytest.param("'</parameter></function>'" + "w" * MAX_LOOKAHEAD, id="tags, and a long way on"),
    ],
)
def test_an_xml_string_may_hold_markup(value, then):
    calls = [ToolCall("f", {"a": value}), *then]
    assert parse(FORMATS["qwen3_xml"].write(calls), "qwen3_xml") == Parsed("", "", calls)


def test_text_after_an_xml_call_waits_no_longer_than_the_lookahead():
    parser = ReplyParser(None, FORMATS["qwen3_xml"], TOOLS)
    assert joined(parts := parser.feed(xml(p("a", "x")) + "\nDone")) == Parsed()
    more = "!" * MAX_LOOKAHEAD
    assert joined(parts + parser.feed(more)) == Parsed("", f"Done{more}", [ToolCall("f", {"a": "x"})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "true", "true"),
        (STRING, '["p"]', '["p"]'),
        (STRING, "  two\nlines\n", "  two\nlines\n"),
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/version"}]}, "3.10", "3.10"),
        ({"enum": ["3.10", "3.11"]}, "3.10", "3.10"),
        ({"const": "null"}, "null", "null"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({}, "7", 7),
        ({}, '"quoted"', '"quoted"'),
        (either({"type": "null"}), "None", None),
        (either({"type": "null"}), "12", "12"),
        (either({"type": "integer"}), "12", 12),
        (either({"type": "integer"}), "3.10", "3.10"),
        (either({"type": "integer"}), "true", "true"),
        (either({"type": "integer", "minimum": 20}), "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        (either({"type": "array", "items": {"type": "integer"}}), "[1]", [1]),
        (either({"type": "array", "items": {"type": "integer"}}), '["p"]', '["p"]'),
        (either({"type": "object", "required": ["k"]}), "{}", "{}"),
        (either({"type": "array"}), "[1] Ada", "[1] Ada"),
        (either({"type": "array"}), "['tis so", "['tis so"),
        ({"type": "array"}, '[1, {"a": "</parameter></function>"}]', [1, {"a": "</parameter></function>"}]),
        ({"type": "array"}, '["two\nlines"]', ["two\nlines"]),
        ({"type": "array"}, "['p', 'q']", ["p", "q"]),
        (
            {"type": "array"},
            r"""['"True"', "it's", '\'\x00\U000e0001\\']""",
            ['"True"', "it's", "'\0\U000e0001\\"],
        ),
        ({"type": "object"}, "{\n'k': [True, None,],\n}", {"k": [True, None]}),
        ({"type": "array"}, "[print(1)]", "[print(1)]"),
        ({"type": "array"}, "('p', (1,))", ["p", [1]]),
        ({"type": "object"}, "{'k': None, 1: 2}", {"k": None, "1": 2}),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "integer"}, "007", 7),
        ({"type": "number"}, "-.5", -0.5),
        (either({"type": "integer"}), "007", "007"),
        (either({"type": "array"}), "(1)", "(1)"),
    ],
)
def test_xml_parameters_take_their_type_from_the_whole_schema(schema, text, value):
    shapes = [{"properties": {"a": schema}}, {"additionalProperties": schema}]
    for shape in [*shapes, {"anyOf": shapes[:1]}]:
        tools = tools_of(f=shape | {"$defs": {"version": STRING}})
        (call,) = parse(xml(p("a", text)), "qwen3_xml", tools=tools).calls
        assert json.dumps(call.arguments) == json.dumps({"a": value})
