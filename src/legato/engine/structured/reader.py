"""Reads a JSON schema of any draft into the form of 2020-12, with each `$ref` to a numbered definition."""

import json
import math
import reprlib
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from legato.engine.structured.patterns import respell
from legato.errors import InputError

Node = dict[str, Any] | bool  # a schema, or a part of one that is a schema itself
Definitions = dict[str, Node]  # by the `$ref` that names each

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
MAX_REFERENCE_DEPTH = 256
MAX_PROPERTIES = 6000
MAX_PARTS = 50_000

_MAX_REFERENCED_CHARACTERS = 2**22  # a part is read once more for each target of a `$ref` that holds it
_MAX_URI_CHARACTERS = 1024

# The keywords that hold one schema, a list of them, or a map of them.
_ONE = {"additionalProperties", "propertyNames", "items", "contains", "not", "if", "then", "else"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAP = {"properties", "patternProperties", "dependentSchemas"}
_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}  # of the same value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_ONE | {"const"}, lambda value: True),
    **dict.fromkeys(_LIST | {"enum"}, lambda value: isinstance(value, list)),
    **dict.fromkeys(_MAP, lambda value: isinstance(value, dict)),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("pattern", "format", "$ref"), lambda value: isinstance(value, str)),
    "type": lambda value: isinstance(value, list) and all(name in TYPES for name in value),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _are_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_are_names, value.values())),
}


class SchemaReader:
    """Keeps the keywords that constrain a value. What is malformed is left out, and told in `fault`."""

    def __init__(self, schema: Any) -> None:
        self.definitions: Definitions = {}
        self.fault: str | None = None
        self._properties: dict[int, int] = {}  # how many each part declares, by its id()
        self._named: dict[str, Any] = {"": schema}  # by the URI of an `$id` or an anchor
        self._bases: dict[int, str] = {}  # the URI that a part's references start from, by the part's id()
        self._references: dict[int, str] = {}  # by the id() of their target
        self._unread: deque[tuple[str, Any, int]] = deque()
        self._depth = self._parts = referenced = 0
        self._index(schema, "")
        self.root = self._read(schema)
        while self._unread:
            reference, target, self._depth = self._unread.popleft()
            referenced += len(json.dumps(target, ensure_ascii=False))
            limit(referenced, "characters in the targets of its references", _MAX_REFERENCED_CHARACTERS)
            self.definitions[reference] = self._read(target)
        limit(sum(self._properties.values()), "properties", MAX_PROPERTIES)
        if self._depth > MAX_REFERENCE_DEPTH:
            self._refuse(f"it has a chain of {self._depth:,} references, of at most {MAX_REFERENCE_DEPTH}")
        in_place = {ref: references(walk(node, {}, _IN_PLACE)) for ref, node in self.definitions.items()}
        try:
            TopologicalSorter(in_place).prepare()
        except CycleError:
            self._refuse("a $ref leads back to itself with no object or array in between")

    def _refuse(self, fault: str) -> None:
        self.fault = self.fault or fault

    def _index(self, part: Any, base: str, is_map: bool = False) -> None:
        if isinstance(part, list):
            for item in part:
                self._index(item, base)
        elif isinstance(part, dict):
            if not is_map and isinstance(name := part.get("$id", part.get("id")), str):
                base, anchor = _locate(base, name)
                limit(len(base), "characters in an $id", _MAX_URI_CHARACTERS)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, part)
            self._bases[id(part)] = base
            for key, value in part.items():
                if key in ("$anchor", "$dynamicAnchor") and isinstance(value, str):
                    self._named.setdefault(f"{base}#{value}", part)
                elif is_map or key not in ("const", "enum", "default", "examples"):
                    self._index(value, base, not is_map and key in (*_MAP, "$defs", "definitions"))

    def _read(self, part: Any) -> Node:
        self._parts += 1
        limit(self._parts, "subschemas", MAX_PARTS)
        if not isinstance(part, dict):
            if not isinstance(part, bool):
                self._refuse(f"{reprlib.repr(part)} is not a schema")
            return part is not False
        node: dict[str, Any] = {}
        for keyword, value in _respell(part).items():
            if keyword not in _KEYWORDS:
                continue
            if not _KEYWORDS[keyword](value):
                self._refuse(f"{keyword} cannot be {reprlib.repr(part.get(keyword, value))}")
            elif keyword != "$ref":
                node[keyword] = int(value) if keyword in _COUNTS else map_parts(self._read, keyword, value)
            elif reference := self._follow(value, self._bases.get(id(part), "")):
                node[keyword] = reference
        self._properties[id(part)] = len(node.get("properties", ()))
        return node

    def _follow(self, written: str, base: str) -> str | None:
        uri, fragment = _locate(base, written)
        anchor, *steps = unquote(fragment).split("/")
        try:
            target = self._named[f"{uri}#{anchor}" if anchor else uri]
            for step in steps:
                key = int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                target = target[key]
        except (LookupError, TypeError, ValueError):
            self._refuse(f"the $ref {written[:200]!r} names no part of it, and nothing is ever fetched")
            return None
        if id(target) not in self._references:
            self._references[id(target)] = f"#/$defs/{len(self._references)}"
            self._unread.append((self._references[id(target)], target, self._depth + 1))
        return self._references[id(target)]


def limit(count: int, what: str, most: int) -> None:
    if count > most:
        raise InputError(f"the schema has more than {most:,} {what}")


def map_parts(change: Callable[[Any], Any], keyword: str, value: Any) -> Any:
    """A keyword's value, with `change` applied to each schema that it holds."""
    if keyword in _LIST:
        return [change(part) for part in value]
    if keyword in _MAP:
        return {name: change(part) for name, part in value.items()}
    return change(value) if keyword in _ONE else value


def walk(node: Node, definitions: Definitions, only: Container[str] = _KEYWORDS) -> Iterator[dict[str, Any]]:
    """`node`, the schemas that it holds under the keywords `only`, and the `definitions` that they use."""
    followed = set()
    parts = [node]
    while parts:
        if isinstance(part := parts.pop(), dict):
            yield part
            for keyword, value in part.items():
                if keyword in only:
                    map_parts(parts.append, keyword, value)
            if part.get("$ref") in definitions and part["$ref"] not in followed:
                followed.add(part["$ref"])
                parts.append(definitions[part["$ref"]])


def references(parts: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(part["$ref"] for part in parts if "$ref" in part))


def with_definitions(node: Node, definitions: Definitions) -> dict[str, Any]:
    """A whole schema, with the definitions that it uses."""
    used = references(walk(node, definitions))
    root = node if isinstance(node, dict) else {"allOf": [node]}
    return root | {
        "$defs": {reference.removeprefix("#/$defs/"): definitions[reference] for reference in used}
    }


def _locate(base: str, reference: str) -> tuple[str, str]:
    """The URI of a document, and the fragment within it."""
    if reference.startswith("#"):  # urljoin would drop a base such as a URN
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""


def _respell(part: dict[str, Any]) -> dict[str, Any]:
    """Clients mix the drafts, and seldom say which they mean, so each spelling is told by its shape."""
    node = dict(part)
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for inclusive, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if isinstance(needs := node.get("dependencies"), dict):
        node["dependentSchemas"] = {
            name: {"required": need} if isinstance(need, list) else need for name, need in needs.items()
        }
    if isinstance(node.get("pattern"), str):
        node["pattern"] = respell(node["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {respell(pattern): each for pattern, each in patterns.items()}
    for keyword in node.keys() & {"$dynamicRef", "$recursiveRef"}:
        node.setdefault("$ref", node[keyword])
    return node
