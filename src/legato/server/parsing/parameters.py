"""What a tool's schema says about how to read its arguments."""

import math
import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from legato.engine.structured.branches import constants_of, type_of
from legato.engine.structured.reader import Node
from legato.engine.structured.schema import Schema

_CHECKS = 256  # on one value, which keeps the event loop free; what they do not reach counts as valid
_CONSTANTS = 4096  # likewise, in one enum
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


class Parameter:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.types = schema.types()

    def choose(self, text: str, reading: Any) -> Any:
        """XML has no quotes, so only the schema can tell the string "1" from the number."""
        if "string" not in self.types:
            return reading
        other = _is_of(reading, self.types - {"string"})
        return reading if other and _fits(reading, self._schema, iter(range(_CHECKS))) else text


class Parameters:
    """Its work grows with the schema, so make it once for a request, off the event loop."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.required = schema.required
        self.declared = {name: Parameter(part) for name, part in schema.properties().items()}
        nodes = {id(node): node for branch in schema.branches() for node in branch}.values()
        others = [part for node in nodes for part in _other_properties(node) if part is not False]
        self.allows_others = bool(others) or not self.declared
        self._other = Parameter(schema.part({"anyOf": others} if others else True))

    def __getitem__(self, name: str) -> Parameter:
        return self.declared.get(name, self._other)


Tools = Mapping[str, Parameters]  # by name


def _other_properties(node: dict[str, Any]) -> list[Node]:
    rest = node.get("additionalProperties", node.get("unevaluatedProperties", False))
    return [rest, *node.get("patternProperties", {}).values()]


def _is_of(value: Any, types: Container[str]) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def _fits(value: Any, schema: Schema, checks: Iterator[int]) -> bool:
    """A quick `Schema.check`, by types, constants, bounds and required keys."""
    return any(
        all(_fits_node(value, node, schema, checks) for node, _ in zip(branch, checks, strict=False))
        for branch in schema.branches()
    )


def _fits_node(value: Any, node: dict[str, Any], schema: Schema, checks: Iterator[int]) -> bool:
    kind = type_of(value)
    if not _is_of(value, node.get("type", [kind])):
        return False
    constants = constants_of(node)
    if constants is not None and len(constants) <= _CONSTANTS and value not in constants:
        return False
    parts: Iterable[tuple[Any, Node]] = ()
    if kind in ("integer", "number"):
        bounded = all(holds(value, node[bound]) for bound, holds in _BOUNDS.items() if bound in node)
        step = node.get("multipleOf")
        return bounded and not (kind == "integer" and isinstance(step, int) and value % step)
    if kind == "array":
        if not node.get("minItems", 0) <= len(value) <= node.get("maxItems", math.inf):
            return False
        items = chain(node.get("prefixItems", ()), repeat(node.get("items", True)))
        parts = zip(value, items, strict=False)
    elif kind == "object":
        if not all(name in value for name in node.get("required", ())):
            return False
        rest = "patternProperties" in node or node.get("additionalProperties", True)
        parts = ((item, node.get("properties", {}).get(name, rest)) for name, item in value.items())
    return all(_fits(item, schema.part(part), checks) for (item, part), _ in zip(parts, checks, strict=False))


UNKNOWN_TOOL = Parameters(Schema(True))
