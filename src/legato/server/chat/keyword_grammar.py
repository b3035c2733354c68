"""The grammars of arguments with bare keys: Python's `a=1, b="x")` and Gemma 4's `{a:1,b:<|"|>x<|"|>}`.

The readers of both take JSON too, so what these spellings cannot hold to a schema is written as JSON.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from legato.engine.structured.branches import Branch, constants_of, types_of
from legato.engine.structured.lowering import Tags
from legato.engine.structured.schema import Schema
from legato.server.chat.lark import Rules, literal
from legato.server.chat.spelled_schema import NeedsJsonError, plain_object, string_terminal
from legato.server.parsing.gemma_calls import QUOTE, write_key
from legato.server.parsing.python_calls import is_keyword

_MAX_DEPTH = 16  # of Gemma's spelling
_MAX_COUNTED_ITEMS = 1024
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}  # a branch has their parts already
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_PYTHON_STRING = r"/'([^'\\\n]|\\[\\'nrt])*'/"
_PYTHON_KEY = "/[A-Za-z_][A-Za-z0-9_]*=/"
_GEMMA_KEY = r'/[^:,{}<"\n ][^:,{}<"\n]*:/'


def python_arguments(rules: Rules, schema: Schema) -> str:
    """All that follows `NAME(`."""
    as_json = schema.lark()  # it refuses a malformed schema
    with suppress(NeedsJsonError):
        properties, required, others = plain_object(schema)
        if others:
            keyword = rules.add(f"{_PYTHON_KEY} {_python_value(rules, others)}")
            return f'({keyword} (COMMA {keyword})*)? ")"'
        if all(map(is_keyword, properties)):
            keywords = (
                (f"{literal(f'{name}=')} {_python_value(rules, part)}", name in required)
                for name, part in properties.items()
            )
            return _in_order(rules, keywords, "COMMA", '")"')
    return f'"**" {rules.add(as_json)} ")"'


def gemma_arguments(rules: Rules, schema: Schema) -> str:
    """All that follows `call:NAME`."""
    as_json = schema.lark()
    return _GemmaValues(rules, schema.tags()).value(schema, depth=0) or as_json


def _in_order(rules: Rules, items: Iterable[tuple[str, bool]], comma: str, end: str) -> str:
    """Each item comes with whether it is required."""
    first = later = end  # from the last item back: what may come first, and what after another item
    for body, required in reversed(list(items)):
        item = rules.add(f"{body} {later}")
        first = item if required else rules.add(f"{item} | {first}")
        later = rules.add(f"{comma} {item}" + ("" if required else f" | {later}"))
    return first


def _python_value(rules: Rules, schema: Schema) -> str:
    options = {rules.add(schema.lark()): None}
    for branch in schema.branches():
        if all(constants_of(node) is None for node in branch):
            types = types_of(branch)
            options |= {text: None for kind, text in _PYTHON_CONSTANTS.items() if kind in types}
            with suppress(NeedsJsonError):
                if "string" in types and string_terminal(branch, "'") == "TEXT":
                    options[_PYTHON_STRING] = None
    return f"({' | '.join(options)})"


class _GemmaValues:
    def __init__(self, rules: Rules, tags: Tags) -> None:
        self._rules, self._tags = rules, tags
        self._known: dict[tuple[int, ...], tuple[Branch, str]] = {}  # holding a node keeps its id its own

    def value(self, schema: Schema, depth: int) -> str:
        """Or "" if the schema allows none."""
        options = [self._branch(schema, branch, depth) for branch in schema.branches() if types_of(branch)]
        return f"({' | '.join(options)})" if options else ""

    def _branch(self, schema: Schema, branch: Branch, depth: int) -> str:
        """Each is written once, which also ends a schema that refers to itself."""
        nodes = [node for node in branch if node.keys() - _COMBINERS]
        if (key := tuple(map(id, nodes))) in self._known:
            return self._known[key][1]
        name = self._rules.new_name()
        self._known[key] = nodes, name
        own: list[Any] = [
            {word: each for word, each in node.items() if word not in _COMBINERS} for node in nodes
        ]
        own += ({"required": tags} for node in nodes if (tags := self._tags.get(id(node))))
        types, options = types_of(nodes), []
        spellings = {"string": self._string, "array": self._array, "object": self._object}
        for kind in sorted(types & spellings.keys()) if depth < _MAX_DEPTH else ():
            with suppress(NeedsJsonError):
                options.append(
                    spellings[kind](schema.part({"type": [kind], "allOf": own or [True]}), depth + 1)
                )
                types.remove(kind)
        if types:
            options.append(
                self._rules.add(schema.part({"type": sorted(types), "allOf": own or [True]}).lark())
            )
        return self._rules.add(" | ".join(options), name)

    def _string(self, schema: Schema, depth: int) -> str:
        rules, text = self._rules, string_terminal(schema.branches()[0], QUOTE)
        token = rules.tokens([QUOTE])
        rest = f"{rules.terminal(text)} {token}" if token else rules.lazy(f"{text} {literal(QUOTE)}")
        return f"{token or literal(QUOTE)} {rest}"

    def _array(self, schema: Schema, depth: int) -> str:
        nodes = schema.branches()[0]
        least = max((int(node.get("minItems", 0)) for node in nodes), default=0)
        most = min((int(node["maxItems"]) for node in nodes if "maxItems" in node), default=None)
        if (
            any(node.keys() & {"prefixItems", "const", "enum"} for node in nodes)
            or max(least, most or 0) > _MAX_COUNTED_ITEMS
            or (most is not None and most < max(least, 1))
            or not (
                item := self.value(
                    schema.part({"allOf": [n.get("items", True) for n in nodes] or [True]}), depth
                )
            )
        ):
            raise NeedsJsonError
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, depth: int) -> str:
        properties, required, others = plain_object(schema)
        if others:
            member = self._rules.add(f"{_GEMMA_KEY} {self.value(others, depth)}")
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # The template sorts the keys, so that is the order that the model has learnt.
        members = (
            (f"{literal(f'{write_key(name)}:')} {self.value(properties[name], depth)}", name in required)
            for name in sorted(properties, key=str.lower)
        )
        return '"{" ' + _in_order(self._rules, members, '","', '"}"')
