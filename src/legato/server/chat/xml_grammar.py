"""The grammar of the arguments in Qwen's XML calls, whose strings have no quotes for %json to hold."""

import re

from legato.engine.structured.branches import Branch, constants_of, types_of
from legato.engine.structured.patterns import for_grammar
from legato.engine.structured.schema import Schema
from legato.server.chat.lark import Rules, literal

_END = '"</function>"'
_CLOSER = r'"\n</parameter>\n"'
_MAX_OPTIONAL = 128  # each parameter that may come next slows the masks within a string
_ENDLESS = 2**31  # characters
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "allOf", "$ref"}
_HELD_FORMAT = re.compile("date|time|duration|email|hostname|ipv|uri|uuid")  # by %json
_ANCHORED_AT_ENDS = re.compile(r"(\^?)(?:\\.|\[(?:\\.|[^]\\])*+\]|[^\\^$[])*+(\$?)", re.DOTALL)


class _NeedsJsonError(Exception):
    """Parameters cannot be held to this schema."""


def xml_arguments(rules: Rules, schema: Schema) -> str:
    """All that follows `<function=NAME>`: parameters in the schema's order, or else a JSON object."""
    as_json = schema.lark()  # it refuses a malformed schema
    try:
        return rf'"\n" {_parameters(rules, schema)}'
    except _NeedsJsonError:
        return rf'"\n" {rules.add(as_json)} "\n" {_END}'


def _parameters(rules: Rules, schema: Schema) -> str:
    properties, required, branches = schema.properties(), schema.required, schema.branches()
    nodes = branches[0] if len(branches) == 1 else []
    others = [node.get("additionalProperties", True) for node in nodes]
    if (
        not nodes
        or any(node.keys() - _OBJECT_KEYWORDS for node in nodes)
        or required - properties.keys()
        or len(properties) - len(required) > _MAX_OPTIONAL
        or any(re.search("[<>\n]", name) for name in properties)
        or (not properties and any(isinstance(other, dict) and other for other in others))
    ):
        raise _NeedsJsonError
    if not properties and False not in others:
        return rules.lazy(f"TEXT {_END}")
    # From the last parameter back: what may follow a closed value, and a string that is left open.
    closed, left_open = _END, ""
    for name, part in reversed(properties.items()):
        optional = name not in required
        if optional and not part.types():
            continue
        head = literal(f"<parameter={name}>\n")
        value = rules.add(_value(rules, part, closed, left_open))
        interrupting = rules.lazy(rf'TEXT "\n" {head}') + f" {value}"
        closed = rules.add(f"{head} {value}" + (f" | {closed}" if optional else ""))
        left_open = rules.add(interrupting + (f" | {left_open}" if optional and left_open else ""))
    return closed


def _value(rules: Rules, schema: Schema, closed: str, left_open: str) -> str:
    """A parameter's value, and all that follows it."""
    types, options = schema.types(), []
    if "string" in types:
        strings = [_string(branch) for branch in schema.branches() if "string" in types_of(branch)]
        if "TEXT" in strings:
            options += [rules.lazy(r'TEXT "</parameter>\n"') + f" {closed}", *filter(None, [left_open])]
        else:
            options.append(rules.lazy(f"({' | '.join(strings)}) {_CLOSER}") + f" {closed}")
    if types != {"string"}:
        if "string" in types:  # a string in JSON's quotes would be read with them
            itself = schema.branches()[0][:1] or [{}]
            schema = schema.part({"type": sorted(types - {"string"}), "allOf": itself})
        options.append(f"{rules.add(schema.lark())} {_CLOSER} {closed}")
    return " | ".join(options)


def _string(branch: Branch) -> str:
    """A terminal for the strings that all of `branch` allows."""
    listed, rules = [], []
    for node in branch:
        if _HELD_FORMAT.match(node.get("format", "")):
            raise _NeedsJsonError
        if values := constants_of(node):
            listed.append(f"({' | '.join(literal(value) for value in values if isinstance(value, str))})")
        least, most = node.get("minLength", 0), node.get("maxLength", _ENDLESS)
        if least or most < _ENDLESS:
            rules.append(f"/(?s:.{{{least},{most if most < _ENDLESS else ''}}})/")
        if "pattern" in node:
            rules += map(_search, for_grammar(node["pattern"]))
    if rules and not listed:
        rules.append('~(TEXT "</parameter>" TEXT)')
    return f"({' & '.join(listed + rules)})" if listed or rules else "TEXT"


def _search(pattern: str) -> str:
    """A schema's pattern may match any part of a string, and a terminal must match the whole."""
    from llguidance import regex_to_lark

    if not (found := _ANCHORED_AT_ENDS.fullmatch(pattern)):
        raise _NeedsJsonError
    before, after = ("" if anchor else "(?s:.*)" for anchor in found.groups())
    return f"/{before}{regex_to_lark(pattern, 'dw')}{after}/"
