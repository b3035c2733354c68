"""What the reply parser makes of a text. Every case is read whole and cut into characters."""

import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.parsing_rig import BEGUN, FORMATS, MAYBE, STRING, TOOLS, parse, tools_of

from legato.engine.prompts.messages import ToolCall, read_chat
from legato.engine.thinking import Thinking
from legato.server.parsing.cursor import MAX_LOOKAHEAD
from legato.server.parsing.names import ToolCallParser
from legato.server.parsing.parser import Parsed, ReplyParser
from legato.server.parsing.tool_formats import TOOL_FORMATS
from legato.server.parsing.values import MAX_DEPTH

F, G = '{"name": "f", "arguments": {"count": 1}}', '{"name": "g"}'
BOTH = [ToolCall("f", {"count": 1}), ToolCall("g", {})]
HERMES_G = f"<tool_call>\n{G}\n</tool_call>"
CLOSERS = "\n</parameter>\n</function>\n</tool_call>"


def p(name, text):
    return f"<parameter={name}>\n{text}\n</parameter>\n"


def xml(*parameters, name="f"):
    return f"<tool_call>\n<function={name}>\n{''.join(parameters)}</function>\n</tool_call>"


XML_F, XML_G = xml(p("count", 1)), xml(name="g")


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("hermes", f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Sure."),
        ("hermes", f"<tool_call>{F}</tool_call><tool_call>{G}", ""),
        ("hermes", f"<tool_call>\n{F}\n{G}\n</tool_call>", ""),
        ("qwen3_xml", f"Sure.\n\n{XML_F}\n{XML_G}", "Sure."),
        ("qwen3_xml", f"Sure.\n<function=f>\n{p('count', 1)}</function>\n<function=g></function>", "Sure."),
        ("qwen3_xml", XML_F.removeprefix("<tool_call>") + XML_G, ""),
        ("qwen3_xml", XML_F.replace("</function>", "") + XML_G, ""),
        ("qwen3_xml", xml('{"count": 1}\n') + XML_G, ""),
        ("llama3_json", F.replace("arguments", "parameters") + "; " + G, ""),
        ("llama3_json", f"Sure. <|python_tag|>{F}\n{G}", "Sure."),
        ("granite", f"<|tool_call|>[{F}, {G}]", ""),
        ("granite", f"<tool_call> [\n{F},\n{G}\n]", ""),
        ("granite", f" [{F}, {G}]\nDone.", "Done."),
        ("mistral", f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', ""),
        ("mistral", 'Sure.[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]g[ARGS]{}', "Sure."),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"count": 1}[TOOL_CALLS]g[CALL_ID]1[ARGS]{}', ""),
        ("mistral", '[TOOL_CALLS] f{"count": 1}\n[TOOL_CALLS]g {}', ""),
        ("bare_list", f"[{F},{G}]", ""),
    ],
)
def test_calls(name, text, content):
    assert parse(text, name) == Parsed("", content, BOTH)


@pytest.mark.parametrize("name", [name for name in FORMATS if name])
def test_a_format_reads_what_it_writes(name):
    assert parse(FORMATS[name].write(BOTH), name) == Parsed("", "", BOTH)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a < b <tool_ca "),
        ("hermes", 'Cut short:\n<tool_call>{"name": "f", "argu'),
        ("hermes", '<tool_call>{"name": "unknown"}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["f"]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "count": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"count": NaN}}</tool_call>'),
        ("hermes", r'<tool_call>{"name": "f", "arguments": {"a": "\ud800"}}</tool_call>'),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>cut"),
        ("qwen3_xml", f"<tool_call>\n<function=f>\n<parameter=a>\n{xml(p(1, 2))}\n{XML_G}\nand cut sho"),
        ("qwen3_xml", xml(p("a", XML_G), name="unknown")),
        ("qwen3_xml", xml(p("a", "x"), "stray words\n")),
        ("llama3_json", ' {"name": "Ada", "born": 1815} is the answer'),
        ("llama3_json", '{"name":"f","summary":"It counts."}'),
        ("llama3_json", '{"name": "f", "description": "It counts.", "parameters": {"type": "object"}}'),
        ("granite", '[{"name":"f","summary":"It counts."}]'),
        ("granite", "[1] Ada"),
        ("llama3_json", '{"name":"f","id":7,"type":"fish"}'),
        ("llama3_json", f"{F} is how you would call it."),
        ("granite", f"[{F}], for example."),
        ("hermes", '<tool_call>{"name":"f","arguments":{"a":"x"}}, "b":"y"}</tool_call>'),
        ("hermes", '<tool_call>{"name":"f","arguments":{"a":"x"}, "b":"y"}</tool_call>'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a":"x"}, "b":"y"}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "[TOOL_CALLS]g[ARGS]{} cut sho'),
        ("mistral", "[TOOL_CALLS]unknown[ARGS]{} and [TOOL_CALLS] alone"),
        (None, f"<tool_call>{F}</tool_call>"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert parse(text, name) == Parsed("", text, [])


def test_a_bare_name_is_no_call_of_a_tool_that_needs_arguments():
    assert parse(G, "llama3_json", tools=tools_of(g={"required": ["a"]})) == Parsed("", G, [])


def test_nesting_has_a_limit():
    def call(depth):
        return f'<tool_call>{{"name": "f", "arguments": {{"items": {"[" * (depth - 2)}{"]" * (depth - 2)}}}}}'

    assert len(parse(call(MAX_DEPTH), "hermes").calls) == 1
    assert parse(call(MAX_DEPTH + 1), "hermes") == Parsed("", call(MAX_DEPTH + 1), [])


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("hermes", f"<tool_call>{F[:-1]}</tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x}}</tool_call>'),
        ("hermes", "<tool_call>"),
        ("granite", f"<|tool_call|>[{F}"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"count": 1'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "x}'),
        ("mistral", "[TOOL_CALLS]"),
        ("qwen3_xml", "<tool_call><function=f>"),
    ],
)
def test_a_broken_call_does_not_swallow_the_next(name, broken):
    assert parse(broken + FORMATS[name].write(BOTH), name) == Parsed("", broken, BOTH)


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
        "</parameter><parameter=b>",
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
    assert parser.feed(xml(p("a", "x")) + "\nDone") == Parsed()
    more = "!" * MAX_LOOKAHEAD
    assert parser.feed(more) == Parsed("", f"Done{more}", [ToolCall("f", {"a": "x"})])


def either(*others):
    return {"anyOf": [STRING, *others]}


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


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize(
    "shown",
    [
        "So:\n```\n{}\n```",
        "```xml\n{}```\n```",
        "~~~\n```\n{}\n~~~",
        "````md\n```\n{}\n```\n````",
        "1. So:\n    ```json\n    {}\n    ```",
        "- ```\n  {}\n  ```",
        "```\n        ```\n+```\n{}\n```",
        "Write `{}` for that.",
        "Here: ```xml\n{}\n```",
        "Use `call {} now` here",
        "A lone ` and ```code``` open nothing.",
    ],
)
def test_a_call_in_code_is_text(name, shown):
    call = FORMATS[name].write(BOTH[1:])
    call = f"<|python_tag|>{call}" if name == "llama3_json" else call
    shown = shown.format(call if "`{}`" not in shown else call.replace("<tool_call>\n<f", "<f"))
    assert parse(f"{shown}\n{call}", name) == Parsed("", shown, BOTH[1:])


@pytest.mark.parametrize("before", ["```\ncode\n```", "Run `ls`", "A lone ` here."])
def test_a_call_may_follow_code_on_its_line(before):
    assert parse(f"{before}[TOOL_CALLS]g[ARGS]{{}}", "mistral") == Parsed("", before, BOTH[1:])


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "granite", "mistral"])
@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("First{0}second", "First\nsecond"),
        ("First {0}second", "First second"),
        ("First\n{0}\n{0}\n  second ", "First\n  second "),
        ("{0}\n\n    code", "    code"),
    ],
)
def test_words_stay_apart_around_calls(name, text, content):
    calls = [ToolCall("f", {"a": "x"})]
    assert parse(text.format(FORMATS[name].write(calls)), name) == Parsed(
        "", content, calls * text.count("{0}")
    )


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
        (None, "<think>Hm.</think>", "", "<think>Hm.</think>"),
    ],
)
def test_thinking(thinking, text, reasoning, content):
    assert parse(text, "hermes", thinking) == Parsed(reasoning, content, [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "granite", "mistral"])
@pytest.mark.parametrize(("thinking", "opening"), [(MAYBE, "<think>\n"), (BEGUN, "")])
def test_calls_may_end_thinking_that_never_closes(name, thinking, opening):
    calls = FORMATS[name].write(BOTH)
    thought = f"Perhaps {calls}.\nI will look."
    assert parse(f"{opening}{thought}\n{calls}\n", name, thinking) == Parsed(thought, "", BOTH)


def test_a_call_stays_a_thought_if_the_reply_is_cut_off_there():
    thought = f"Should I run\n{HERMES_G}"
    parser = ReplyParser(BEGUN, FORMATS["hermes"], TOOLS)
    assert parser.feed(thought, last=True, cut_off=True) == Parsed(thought, "", [])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_call_that_is_made_is_shallow_enough_to_come_back(name):
    for depth in MAX_DEPTH - 2, MAX_DEPTH - 1:
        calls = [ToolCall("f", {"items": json.loads("[" * depth + "]" * depth)})]
        made = parse(FORMATS[name].write(calls), name).calls
        assert (made == calls) == (depth == MAX_DEPTH - 2)
        for call in made:
            read_chat([{"role": "assistant", "tool_calls": [{"function": call._asdict()}]}], None, None)


def test_a_fence_in_the_thinking_ends_with_it():
    assert parse(f"<think>```\n</think>{HERMES_G}", "hermes") == Parsed("```", "", BOTH[1:])


def test_where_only_leading_calls_count_an_answer_is_untouched():
    answer = '{"tag": "<function=g></function>"} '
    assert parse(answer, "qwen3_xml", leading_only=True) == Parsed("", answer, [])
    assert parse(f"<think>Hm.</think>\n{XML_F}\n{XML_G}", "qwen3_xml", leading_only=True).calls == BOTH


def test_text_is_held_only_while_it_may_lead_to_a_marker():
    parser = ReplyParser(MAYBE, TOOL_FORMATS["hermes"], TOOLS)
    pieces = ["<", "b> a ", "<tool", "s>"]
    assert [parser.feed(piece).content for piece in pieces] == ["", "<b> a", "", " <tools>"]


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "mistral"])
def test_a_call_is_sent_before_the_next_is_complete(name):
    calls = [ToolCall("f", {"a": "x"})] * 2
    assert ReplyParser(None, FORMATS[name], TOOLS).feed(FORMATS[name].write(calls)[:-20]).calls == calls[:1]


FRAGMENTS = st.sampled_from([
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function=f>",
    "</function>", "<parameter=a>", "<parameter=items>", "</parameter>", F, G, XML_F, XML_G, CLOSERS,
    f"<tool_call>{F}", f"[{F}]", "<tool", "[TOOL_CALLS]", "g[ARGS]", "```", *"{}[]\"',;\\<> \n`é",
])  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    text=st.lists(FRAGMENTS, max_size=14).map("".join),
    cuts=st.lists(st.integers(0, 200)),
    thinking=st.sampled_from([None, MAYBE, BEGUN]),
)
def test_any_cut_gives_the_same_and_loses_no_text(name, text, cuts, thinking):
    parsed = parse(text, name, thinking, cuts=cuts)
    assert parsed.calls or thinking or parsed.content == text


def test_the_command_line_offers_every_format():
    assert set(get_args(ToolCallParser)) == {"auto", "none", *TOOL_FORMATS} - {"mistral_list"}
