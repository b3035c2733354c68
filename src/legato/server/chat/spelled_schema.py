"""How much of a schema a grammar can hold in a spelling that is not JSON."""

import re
from typing import NamedTuple

from legato.engine.structured.branches import Branch, constants_of
from legato.engine.structured.patterns import for_grammar
from legato.engine.structured.schema import Schema
from legato.server.chat.lark import literal

_MAX_OPTIONAL = 128  # each parameter that may come next slows the masks within a string
_ENDLESS = 2**31  # characters
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "allOf", "$ref"}
_HELD_FORMAT = re.compile("date|time|duration|email|hostname|ipv|uri|uuid")  # by %json
_ANCHORED_AT_ENDS = re.compile(r"(\^?)(?:\\.|\[(?:\\.|[^]\\])*+\]|[^\\^$[])*+(\$?)", re.DOTALL)


class NeedsJsonError(Exception):
    """Only %json can hold this schema."""


class PlainObject(NamedTuple):
    properties: dict[str, Schema]  # those that can have a value
    required: frozenset[str]
    others: Schema | None  # the values of any keys, if it declares none and is not closed


def plain_object(schema: Schema) -> PlainObject:
    """Raises NeedsJsonError for a union, a constant, or rules about the keys."""
    properties, required, branches = schema.properties(), schema.required, schema.branches()
    if (
        len(branches) != 1
        or not branches[0]  # there are too many
        or any(node.keys() - _OBJECT_KEYWORDS for node in branches[0])
        or required - properties.keys()
        or len(properties) - len(required) > _MAX_OPTIONAL
        or not all(properties[name].types() for name in required)
    ):
        raise NeedsJsonError
    others = schema.part({"allOf": [node.get("additionalProperties", True) for node in branches[0]]})
    possible = {name: part for name, part in properties.items() if part.types()}
    return PlainObject(possible, required, others if others.types() and not properties else None)


def string_terminal(branch: Branch, closer: str) -> str:
    """A terminal for the strings that all of `branch` allows, where `closer` ends a string."""
    listed, rules = [], []
    for node in branch:
        if _HELD_FORMAT.match(node.get("format", "")):
            raise NeedsJsonError
        if values := constants_of(node):
            texts = [value for value in values if isinstance(value, str)]
            if any(closer in text for text in texts):
                raise NeedsJsonError
            listed.append(f"({' | '.join(map(literal, texts))})")
        least, most = node.get("minLength", 0), node.get("maxLength", _ENDLESS)
        if least or most < _ENDLESS:
            rules.append(f"/(?s:.{{{least},{most if most < _ENDLESS else ''}}})/")
        if "pattern" in node:
            rules += map(_search, for_grammar(node["pattern"]))
    if rules and not listed:
        rules.append(f"~(TEXT {literal(closer)} TEXT)")
    return f"({' & '.join(listed + rules)})" if listed or rules else "TEXT"


def _search(pattern: str) -> str:
    """A schema's pattern may match any part of a string, and a terminal must match the whole."""
    from llguidance import regex_to_lark

    if not (found := _ANCHORED_AT_ENDS.fullmatch(pattern)):
        raise NeedsJsonError
    before, after = ("" if anchor else "(?s:.*)" for anchor in found.groups())
    return f"/{before}{regex_to_lark(pattern, 'dw')}{after}/"
