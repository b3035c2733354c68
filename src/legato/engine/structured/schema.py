"""A client's JSON schema: what it allows, as a grammar and as a check."""

import copy
import json
from collections import Counter
from typing import Any, Self

from legato.engine.nesting import check_numbers, depth_of, loads
from legato.engine.structured import sandbox
from legato.engine.structured.branches import Branch, Brancher, types_of
from legato.engine.structured.lowering import Tags, find_tags, to_lark
from legato.engine.structured.reader import Node, SchemaReader, limit, walk, with_definitions
from legato.engine.structured.validation import find_miss
from legato.errors import InputError, SchemaMissError

MAX_CHARACTERS = 2**20
MAX_NESTING = 100

_MAX_LARK_CHARACTERS = 2**22  # the grammar of each part repeats the definitions that it uses
_CHECK_SECONDS, _CHECK_SECONDS_PER_CHARACTER = 2, 2e-5


class Schema:
    """Takes a dict, a bool or JSON text, and raises InputError if it is past a limit of size.

    Only `lark` and `check` refuse a malformed schema, since that of a tool may be no more than advice.
    """

    def __init__(self, definition: object) -> None:
        plain, characters = _plain(definition)
        reader = SchemaReader(plain)
        self._node, self._definitions, self._fault = reader.root, reader.definitions, reader.fault
        self._brancher = Brancher(reader.definitions, characters)
        self._spent = Counter[str]()  # shared with its parts

    def lark(self) -> str:
        """The body of a Lark rule. It leaves the rules that no grammar can hold to `check`."""
        self._refuse_if_malformed()
        lark = to_lark(self._node, self._definitions, self._brancher)
        self._spent["lark"] += len(lark)
        limit(self._spent["lark"], "characters once its references are written out", _MAX_LARK_CHARACTERS)
        return lark

    def check(self, value: object) -> None:
        """Raises SchemaMissError. It waits for another process, so keep it off an event loop."""
        self.check_text(json.dumps(value))

    def check_text(self, text: str) -> None:
        self._refuse_if_malformed()
        seconds = _CHECK_SECONDS + _CHECK_SECONDS_PER_CHARACTER * len(text)
        try:
            miss = sandbox.run(seconds, find_miss, with_definitions(self._node, self._definitions), text)
        except sandbox.TooCostlyError as cost:
            miss = f"cannot be checked, which takes {cost}: simplify the schema's patterns and unions"
        if miss:
            raise SchemaMissError(f"the reply {miss}")

    def branches(self) -> list[Branch]:
        """The alternatives through `$ref`, `allOf`, `anyOf` and `oneOf`; `[[]]` if there are too many.

        In them, `type` is always a list.
        """
        return self._brancher.branches(self._node)

    def tags(self) -> Tags:
        """The properties that tell the options of its unions apart, at any depth."""
        return find_tags(walk(self._node, self._definitions), self._brancher)

    def types(self) -> frozenset[str]:
        """The JSON types that the whole schema allows. "number" stands for "integer" too."""
        types = frozenset[str]().union(*map(types_of, self.branches()))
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
        return {name: self.part(_joined("anyOf", each)) for name, each in options.items()}

    @property
    def required(self) -> frozenset[str]:
        """The properties that every alternative requires."""
        each = [frozenset(n for node in branch for n in node.get("required", ())) for branch in self._objects]
        return frozenset.intersection(*each) if each else frozenset()

    @property
    def _objects(self) -> list[Branch]:
        return [branch for branch in self.branches() if "object" in types_of(branch)]

    def part(self, node: Node) -> Self:
        """The schema of a node from `branches`."""
        part = copy.copy(self)
        part._node = node
        return part

    def _refuse_if_malformed(self) -> None:
        if self._fault:
            raise InputError(f"cannot compile the schema: {self._fault}")


def _joined(keyword: str, nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else {keyword: nodes}


def _plain(definition: object) -> tuple[Any, int]:
    """A copy that is plain JSON within the limits, and the length of its text."""
    try:
        text = definition
        if not isinstance(text, str):
            text = json.dumps(definition, ensure_ascii=False, separators=(",", ":"), default=dict)
        limit(len(text), "characters", MAX_CHARACTERS)
        schema = loads(text)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot compile the schema, which is not JSON: {error}") from None
    limit(depth_of(schema), "levels of objects and arrays", MAX_NESTING)
    check_numbers("the schema", schema)
    return schema, len(text)
