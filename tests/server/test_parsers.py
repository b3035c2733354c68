"""The calls that the reply parser finds. Every case is read whole and cut into characters."""

import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.parsing_rig import BEGUN, FORMATS, MAYBE, STRING, TOOLS, Parsed, joined, parse, tools_of
from server.reply_texts import (
    ANNOUNCED,
    BOTH,
    CLOSERS,
    NEXT,
    XML_F,
    XML_G,
    F,
    G,
    Q,
    either,
    p,
    xml,
)

from legato.engine.prompts.messages import ToolCall, read_chat
from legato.server.parsing.names import ToolCallParser
from legato.server.parsing.parser import ReplyParser
from legato.server.parsing.tool_formats import TOOL_FORMATS
from legato.server.parsing.values import MAX_DEPTH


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
        ("hermes", f'<tool_call>{{"arguments": {{"count": 1,}}, "name": "f"}}{G}', ""),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"count\": 1}"}' + G, ""),
        ("phi4_mini_json", f"import functools\nfunctools[{F}, {G}]", "import functools"),
        ("phi4_mini_json", f"[{F}, {G}]", ""),
        ("pythonic", " [\n  f( count = 1, ),\n  g(),\n]", ""),
        ("pythonic", "Sure.<|python_start|>[f(**{'count': 1}), g()]<|python_end|>", "Sure."),
        ("gemma3", "Sure.\n```tool_code\nprint(f(count=1))\ng()\n```\nDone.", "Sure.\nDone."),
        ("gemma3", "[f(count=1), g()]", ""),
        ("gemma4", 'Sure.<|tool_call>call:f{ "count": 1 }<tool_call|><|tool_call>call:g{}', "Sure."),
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
        ("qwen3_xml", xml(p("a", XML_G), name="unknown")),
        ("llama3_json", ' {"name": "Ada", "born": 1815} is the answer'),
        ("llama3_json", '{"name":"f","summary":"It counts."}'),
        ("llama3_json", '{"name": "f", "description": "It counts.", "parameters": {"type": "object"}}'),
        ("granite", '[{"name":"f","summary":"It counts."}]'),
        ("granite", "[1] Ada"),
        ("llama3_json", '{"name":"f","id":7,"type":"fish"}'),
        ("llama3_json", f"{F} is how you would call it."),
        ("granite", f"[{F}], for example."),
        ("pythonic", "[f(x)](a link)"),
        ("pythonic", "[f(count=1)] would count."),
        ("pythonic", "f(count=1)"),
        ("gemma3", "```tool_code\nunknown(a='```tool_code g()')\n```"),
        ("gemma4", f"<|tool_call>call:unknown{{a:{Q}<|tool_call>call:g{{}}{Q}}}<tool_call|>"),
        ("mistral", "[TOOL_CALLS]unknown[ARGS]{} and [TOOL_CALLS] alone"),
        (None, f"<tool_call>{F}</tool_call>"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert parse(text, name) == Parsed("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "arguments", "content"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"count": 1}\n</tool_call>', '{"count": 1', ""),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"count": NaN}}', '{"count": ', "NaN}}"),
        ("hermes", r'<tool_call>{"name": "f", "arguments": {"a": "\ud800"}}', r'{"a": "\ud800"', ""),
        ("hermes", '<tool_call>{"name":"f","arguments":{"a":"x"}}, "b":"y"}', '{"a": "x"', ', "b":"y"}'),
        ("hermes", '<tool_call>{"name":"f","arguments":{"a":"x"}, "b":"y"}</tool_call>', '{"a": "x"', ""),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a":"x"}, "b":"y"}', '{"a": "x"', ', "b":"y"}'),
        (
            "mistral",
            '[TOOL_CALLS]f[ARGS]{"a": "[TOOL_CALLS]g[ARGS]{} x',
            '{"a": "[TOOL_CALLS]g[ARGS]{} x',
            "",
        ),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>cut", '{"a": "cut', ""),
        (
            "qwen3_xml",
            f"<function=f><parameter=a>\n{XML_G}\nand",
            json.dumps({"a": f"{XML_G}\nand"})[:-2],
            "",
        ),
        (
            "qwen3_xml",
            xml(p("items", f"[{'1, ' * 30}x]")),
            '{"items": [' + "1, " * 30,
            "</function>\n</tool_call>",
        ),
        (
            "llama3_json",
            f'{{"name": "f", "parameters": {{"a": "{"x" * 30}"}}}} is how',
            f'{{"a": "{"x" * 30}"',
            "is how",
        ),
        ("gemma4", f"<|tool_call>call:f{{a:{Q}x{Q}}},b:1}}", '{"a": "x"', ",b:1}"),
        ("gemma3", "```tool_code\nf(a='x', 2)", '{"a": "x", ', "2)"),
    ],
)
def test_a_call_that_breaks_once_it_has_begun_is_never_valid(name, text, arguments, content):
    assert parse(text, name) == Parsed("", content, [ToolCall("f", arguments)])


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("pythonic", r"'it\'s \d\x41\101\n'", "it's \\dAA\n"),
        ("pythonic", '"""two\n"lines" """', 'two\n"lines" '),
        ("pythonic", "[(1,), {2: None}, -.5, True, false, '']", [[1], {"2": None}, -0.5, True, False, ""]),
        ("gemma4", f'{Q}"\\n\n}}<tool_call|>{Q}', '"\\n\n}<tool_call|>'),
        (
            "gemma4",
            f"[None,null,1e-05,celsius,{{a b:1,{Q}c:{Q}:2}}]",
            [None, None, 1e-5, "celsius", {"a b": 1, "c:": 2}],
        ),
    ],
)
def test_values_in_a_formats_own_spelling(name, text, value):
    call = f"[f(a={text})]" if name == "pythonic" else f"<|tool_call>call:f{{a:{text}}}<tool_call|>"
    assert parse(call, name) == Parsed("", "", [ToolCall("f", {"a": value})])


def test_a_bare_name_is_no_call_of_a_tool_that_needs_arguments():
    assert parse(G, "llama3_json", tools=tools_of(g={"required": ["a"]})) == Parsed("", G, [])


def test_nesting_has_a_limit():
    def call(depth):
        return f'<tool_call>{{"name": "f", "arguments": {{"items": {"[" * (depth - 2)}{"]" * (depth - 2)}}}}}'

    kinds = [type(parse(call(MAX_DEPTH + more), "hermes").calls[0].arguments) for more in (0, 1)]
    assert kinds == [dict, str]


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
        ("gemma4", f"<|tool_call>call:f{{a:{Q}x"),
    ],
)
def test_a_broken_call_does_not_swallow_the_next(name, broken):
    calls = [ToolCall("f", {"a": "y"}), BOTH[1]]
    parsed = parse(broken + FORMATS[name].write(calls), name)
    *before, first, second = parsed.calls
    assert [first, second] == calls
    assert (parsed.content, [type(call.arguments) for call in before]) in [(broken, []), ("", [str])]


@pytest.mark.parametrize("name", sorted(TOOL_FORMATS.keys() - {"gemma3", "openai"}))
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
    call = f"<|python_tag|>{call}" if name in ("llama3_json", "pythonic") else call
    shown = shown.format(call if "`{}`" not in shown else call.replace("<tool_call>\n<f", "<f"))
    assert parse(f"{shown}\n{call}", name) == Parsed("", shown, BOTH[1:])


@pytest.mark.parametrize("before", ["```\ncode\n```", "Run `ls`", "A lone ` here."])
def test_a_call_may_follow_code_on_its_line(before):
    assert parse(f"{before}[TOOL_CALLS]g[ARGS]{{}}", "mistral") == Parsed("", before, BOTH[1:])


@pytest.mark.parametrize("name", ANNOUNCED)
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


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_call_that_is_made_is_shallow_enough_to_come_back(name):
    for depth in MAX_DEPTH - 2, MAX_DEPTH - 1:
        calls = [ToolCall("f", {"items": json.loads("[" * depth + "]" * depth)})]
        made = parse(FORMATS[name].write(calls), name).calls
        assert (made == calls) == (depth == MAX_DEPTH - 2)
        for call in made:
            read_chat([{"role": "assistant", "tool_calls": [{"function": call._asdict()}]}], None, None)


def test_where_only_leading_calls_count_an_answer_is_untouched():
    answer = '{"tag": "<function=g></function>"} '
    assert parse(answer, "qwen3_xml", leading_only=True) == Parsed("", answer, [])
    assert parse(f"<think>Hm.</think>\n{XML_F}\n{XML_G}", "qwen3_xml", leading_only=True).calls == BOTH


def test_text_is_held_only_while_it_may_lead_to_a_marker():
    parser = ReplyParser(MAYBE, TOOL_FORMATS["hermes"], TOOLS)
    pieces = ["<", "b> a ", "<tool", "s>"]
    assert [joined(parser.feed(piece)).content for piece in pieces] == ["", "<b> a", "", " <tools>"]


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "mistral"])
def test_a_call_is_sent_before_the_next_is_complete(name):
    calls = [ToolCall("f", {"a": "x"})] * 2
    parts = ReplyParser(None, FORMATS[name], TOOLS).feed(FORMATS[name].write(calls)[:-20])
    assert joined(parts).calls == calls[:1]


FILE = 'def f():\n    return "é\\<b>"  # a comment\n' * 8
LONG = {"a": FILE, "items": [{"old": FILE}, *range(40)], "other": FILE, "count": 12}


@pytest.mark.parametrize("name", [name for name in FORMATS if name])
def test_arguments_pass_as_they_are_written(name):
    properties = {"a": STRING, "items": {"type": "array"}, "other": either({"type": "null"}), "count": {}}
    parser = ReplyParser(None, FORMATS[name], tools_of(f={"properties": properties}))
    fed = [*map(parser.feed, FORMATS[name].write([ToolCall("f", LONG)])), parser.feed("", last=True)]
    assert joined(part for parts in fed for part in parts) == Parsed("", "", [ToolCall("f", LONG)])
    silences = "".join("x" if parts else " " for parts in fed).split("x")
    assert max(map(len, silences)) < 80


@pytest.mark.parametrize("name", [name for name in FORMATS if name])
def test_a_call_that_is_cut_off_is_never_repaired(name):
    arguments = {"a": 'x "y"\n</function>\nz', "items": [True, {"k": 10}], "count": 12}
    text, whole = FORMATS[name].write([ToolCall("f", arguments)]), json.dumps(arguments)
    for size in range(text.index("x "), len(text)):
        parsed = parse(text[:size], name, cut_off=True)
        ((_, sent),) = parsed.calls
        if isinstance(sent, dict):
            assert (sent, size > text.index("12") + 2) == (arguments, True)
        else:
            assert (sent[:9], parsed.content) == (whole[: min(9, len(sent))], "")


def test_a_call_with_no_opener_waits_unless_it_is_forced():
    for forced in False, True:
        parser = ReplyParser(None, FORMATS["bare_list"], TOOLS, leading_only=True, forced=forced)
        assert bool(parser.feed(f"[{F[:-3]}")) == forced


def test_closing_tags_in_an_xml_string_that_is_cut_off_end_no_call():
    call = xml(p("a", "x"))
    (broken,) = parse(f"{call}\nand so o", "qwen3_xml", cut_off=True).calls
    assert broken.arguments == json.dumps({"a": f"x{CLOSERS}\nand so o"})[:-2]
    assert parse(f"{call}\n<tool_c", "qwen3_xml", cut_off=True).calls == [ToolCall("f", {"a": "x"})]


FRAGMENTS = st.sampled_from([
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function=f>",
    "</function>", "<parameter=a>", "<parameter=items>", "</parameter>", F, G, XML_F, XML_G, CLOSERS,
    f"<tool_call>{F}", f"[{F}]", "<tool", "[TOOL_CALLS]", "g[ARGS]", "```",
    "<|tool_call>call:f{a:", Q, "[f(a=", "```tool_code", NEXT, "<|channel|>analysis", " to=functions.f",
    "<|message|>", '{"name": "f", "arguments": {"a": "' + "x" * 30, *"()", *"{}[]\"',;\\<> \n`é",
])  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    text=st.lists(FRAGMENTS, max_size=14).map("".join),
    cuts=st.lists(st.integers(0, 200)),
    thinking=st.sampled_from([None, MAYBE, BEGUN]),
    cut_off=st.booleans(),
)
def test_any_cut_gives_the_same_and_loses_no_text(name, text, cuts, thinking, cut_off):
    parsed = parse(text, name, thinking, cuts=cuts, cut_off=cut_off)
    assert parsed.calls or thinking or name == "openai" or parsed.content == text


def test_the_command_line_offers_every_format():
    assert set(get_args(ToolCallParser)) == {"auto", "none", "qwen3_coder", *TOOL_FORMATS} - {"mistral_list"}
