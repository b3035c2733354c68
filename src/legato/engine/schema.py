"""A client's JSON schema: what it allows, as a grammar and as a check."""

import copy
import json
from typing import Any, Self

from legato.engine.schema_reader import TYPES, Definitions, Node, SchemaReader, with_definitions
from legato.errors import InputError, SchemaMissError

MAX_CHARACTERS = 2**20
MAX_NESTING = 100
MAX_PROPERTIES = 6000

Branch = list[dict[str, Any]]  # schemas that must all hold

_BRANCHING_STEPS = 2**18  # for all the parts of one schema together
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class Schema:
    """Takes a dict, a bool or JSON text, and raises InputError if it is past a limit of size.

    Only `lark` and `check` refuse a malformed schema, since that of a tool may be no more than advice.
    """

    def __init__(self, definition: object) -> None:
        reader = SchemaReader(_plain(definition))
        _limit(reader.properties, "properties", MAX_PROPERTIES)
        self._node, self._definitions, self._fault = reader.root, reader.definitions, reader.fault
        self._brancher = _Brancher(reader.definitions)

    def lark(self) -> str:
        """The body of a Lark rule. It leaves the rules that no grammar can hold to `check`."""
        options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        return f"%json {json.dumps(self._whole() | {'x-guidance': options})}"

    def check(self, value: object) -> None:
        """Raises SchemaMissError. It can take a moment, so keep it off an event loop."""
        from jsonschema import Draft202012Validator

        for error in Draft202012Validator(self._whole()).iter_errors(value):
            raise SchemaMissError(f"the reply breaks its schema's {error.validator} at {error.json_path}")

    def branches(self) -> list[Branch]:
        """The alternatives through `$ref`, `allOf`, `anyOf` and `oneOf`; `[[]]` if there are too many.

        In them, `type` is always a list.
        """
        return self._brancher.branches(self._node)

    def types(self) -> frozenset[str]:
        """The JSON types that the whole schema allows. "number" stands for "integer" too."""
        types = frozenset[str]().union(*map(_types_of, self.branches()))
        return types - {"integer"} if "number" in types else types

    def properties(self) -> dict[str, Self]:
        """Those that any alternative declares."""
        options: dict[str, list[Node]] = {}
        for branch in self._objects:
            parts: dict[str, list[Node]] = {}
            for node in branch:
                for name, part in node.get("properties", {}).items():
                    parts.setdefault(name, []).append(part)
            for name, each in parts.items():
                options.setdefault(name, []).append(_joined("allOf", each))
        return {name: self._part(_joined("anyOf", each)) for name, each in options.items()}

    @property
    def required(self) -> frozenset[str]:
        """The properties that every alternative requires."""
        each = [frozenset(n for node in branch for n in node.get("required", ())) for branch in self._objects]
        return frozenset.intersection(*each) if each else frozenset()

    @property
    def _objects(self) -> list[Branch]:
        return [branch for branch in self.branches() if "object" in _types_of(branch)]

    def _part(self, node: Node) -> Self:
        part = copy.copy(self)
        part._node = node
        return part

    def _whole(self) -> dict[str, Any]:
        if self._fault:
            raise InputError(f"cannot compile the schema: {self._fault}")
        return with_definitions(self._node, self._definitions)


class _Brancher:
    """Multiplies out a schema's unions, for a bounded number of steps."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._known: dict[int, tuple[Node, list[Branch]]] = {}  # holding a node keeps its id its own
        self._steps_left = _BRANCHING_STEPS

    def branches(self, node: Node) -> list[Branch]:
        """Each node is expanded once, so that asking again spends no steps."""
        if id(node) not in self._known:
            self._known[id(node)] = node, []  # a cycle adds no alternative
            try:
                self._known[id(node)] = node, self._expand(node)
            except (OverflowError, RecursionError):
                self._known[id(node)] = node, [[]]
        return self._known[id(node)][1]

    def _expand(self, node: Node) -> list[Branch]:
        if isinstance(node, bool):
            return [[]] if node else []
        factors = [self._expand(part) for part in node.get("allOf", ())]
        for keyword in "anyOf", "oneOf":
            if keyword in node:
                factors.append([branch for part in node[keyword] for branch in self._expand(part)])
        if "$ref" in node:
            factors.append(self.branches(self._definitions[node["$ref"]]))
        branches = [[node]]
        for factor in factors:
            self._steps_left -= _size(branches) * len(factor) + _size(factor) * len(branches)
            if self._steps_left < 0:
                raise OverflowError
            branches = [first + second for first in branches for second in factor]
        return branches


def _size(branches: list[Branch]) -> int:
    return sum(map(len, branches))


def _joined(keyword: str, nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else {keyword: nodes}


def _types_of(branch: Branch) -> set[str]:
    types = set(TYPES)
    for node in branch:
        if "type" in node:
            types &= {*node["type"], "integer"} if "number" in node["type"] else {*node["type"]}
        if "const" in node or "enum" in node:
            types &= set(map(_type_of, [node["const"]] if "const" in node else node["enum"]))
    return types


def _type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("integer" if value.is_integer() else "number")


def _plain(definition: object) -> Any:
    """A copy that is plain JSON within the limits."""
    try:
        text = definition
        if not isinstance(text, str):
            text = json.dumps(definition, ensure_ascii=False, separators=(",", ":"), default=dict)
        _limit(len(text), "characters", MAX_CHARACTERS)
        level = [schema := json.loads(text)]
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot compile the schema, which is not JSON: {error}") from None
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    _limit(depth, "levels of objects and arrays", MAX_NESTING)
    return schema


def _limit(count: int, what: str, most: int) -> None:
    if count > most:
        raise InputError(f"the schema has {count:,} {what}, of at most {most:,}")
