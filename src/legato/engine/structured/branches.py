"""A schema as a list of alternatives, which tells what it allows without regard to how it is written."""

from typing import Any

from legato.engine.structured.reader import TYPES, Definitions, Node

Branch = list[dict[str, Any]]  # schemas that must all hold

_MAX_STEPS, _STEPS_PER_CHARACTER = 2**18, 32  # for all the parts of one schema together
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class Brancher:
    """Multiplies out a schema's unions, for a bounded number of steps."""

    def __init__(self, definitions: Definitions, characters: int) -> None:
        self._definitions = definitions
        self._known: dict[int, tuple[Node, list[Branch]]] = {}  # holding a node keeps its id its own
        self._steps_left = min(_MAX_STEPS, _STEPS_PER_CHARACTER * characters)

    def branches(self, node: Node) -> list[Branch]:
        """Each node is expanded once, so that asking again spends no steps."""
        if id(node) not in self._known:
            self._known[id(node)] = node, []  # a cycle adds no alternative
            try:
                self._known[id(node)] = node, self._expand(node)
            except (OverflowError, RecursionError):
                self._known[id(node)] = node, [[]]
        return self._known[id(node)][1]

    def literals(self, node: Node) -> list[Any]:
        """The values that `node` lists in `const` or `enum`; none if it allows others too."""
        values = []
        for branch in self.branches(node):
            listing = next((each for each in map(constants_of, branch) if each is not None), None)
            if listing is None:
                return []
            values += listing
        return values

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
            if self._steps_left >= 0:
                self._steps_left -= _size(branches) * len(factor) + _size(factor) * len(branches)
            if self._steps_left < 0:
                raise OverflowError
            branches = [first + second for first in branches for second in factor]
        return branches


def _size(branches: list[Branch]) -> int:
    """The steps that it takes to read them."""
    lists = ("enum", "properties", "required")
    return sum(1 + sum(len(node.get(key, ())) for key in lists) // 32 for each in branches for node in each)


def types_of(branch: Branch) -> set[str]:
    types = set(TYPES)
    for node in branch:
        if "type" in node:
            types &= {*node["type"], "integer"} if "number" in node["type"] else {*node["type"]}
        if (constants := constants_of(node)) is not None:
            types &= set(map(type_of, constants))
    return types


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("integer" if value.is_integer() else "number")


def constants_of(node: dict[str, Any]) -> list[Any] | None:
    """The only values that `node` allows, if it lists them."""
    return [node["const"]] if "const" in node else node.get("enum")
