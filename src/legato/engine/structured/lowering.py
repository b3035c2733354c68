"""Rewrites a schema as one that llguidance compiles rightly and cheaply. The final check holds the rest."""

import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import groupby
from typing import Any

from legato.engine.structured.branches import Brancher
from legato.engine.structured.patterns import for_grammar
from legato.engine.structured.reader import Definitions, Node, map_parts, references, walk, with_definitions

Tags = dict[int, list[str]]  # by the id() of the schema that declares them

MAX_OPTIONAL_RUN = 400  # llguidance's time for a mask is quadratic in the properties that may come next

_OPTIONS = {
    # Given free whitespace, a model that favours newlines would write them until it ran out of tokens.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": True,  # a format that it does not know is only an annotation
}
_MAXIMA = {"maxLength", "maxItems", "maxProperties"}
_HELD = {  # the keywords that the grammar holds
    *("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("pattern", "format", "minLength"),
    *("items", "prefixItems", "minItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties"),
    *_MAXIMA,
}

_LARGEST_COUNT = 2**31  # more than any reply holds
_LARGEST_BOUND = 9e18  # llguidance's ranges overflow just beyond it
_NO_BOUND = 1e30  # what lies beyond it stands for the range of a float
_TINY = 1e-30
_MAX_COUNTED_OPTIONS = 20  # to require one of an object's optional properties takes a rule for each
_MAX_LISTED_NAMES = 6000  # of all the objects whose keys come from an enum
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMATS = {f"uuid{version}": _UUID % version for version in range(1, 9)}  # pydantic's


def to_lark(root: Node, definitions: Definitions, brancher: Brancher) -> str:
    parts = list(walk(root, definitions))
    rewriter = _Rewriter(brancher, find_tags(parts, brancher))
    for reference in references(parts):
        rewriter.definitions[reference] = rewriter.rewrite(definitions[reference])
    schema = with_definitions(rewriter.rewrite(root), rewriter.definitions)
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS}, separators=(',', ':'))}"


def find_tags(nodes: Iterable[dict[str, Any]], brancher: Brancher) -> Tags:
    """A union's tag must be written even if it has a default: without it, several options would match."""
    tags: Tags = {}
    for node in nodes:
        branches = [branch for option in node.get("oneOf", ()) for branch in brancher.branches(option)]
        parts = [part for branch in branches for part in branch if "properties" in part]
        for part in parts if len(parts) > 1 else ():
            if id(part) in tags:
                continue
            shared = [name for name in part["properties"] if name in parts[part is parts[0]]["properties"]]
            tags[id(part)] = [name for name in shared if brancher.literals(part["properties"][name])]
    return tags


class _Rewriter:
    def __init__(self, brancher: Brancher, tags: Tags) -> None:
        self.definitions: Definitions = {}
        self._brancher = brancher
        self._tags = tags
        self._names_left = _MAX_LISTED_NAMES

    def rewrite(self, node: Node) -> Node:
        if isinstance(node, bool):
            return node
        if node.get("not") in ({}, True):
            return False
        # The order of the keywords decides that of an object's properties.
        new = {
            keyword: map_parts(self.rewrite, keyword, value)
            for keyword, value in node.items()
            if keyword in _HELD and not (keyword in _MAXIMA and value > _LARGEST_COUNT)
        }
        if "oneOf" in new:
            _add(new, "anyOf", new.pop("oneOf"))
        if tags := self._tags.get(id(node)):
            new["required"] = [*new.get("required", ()), *tags]
        if "propertyNames" in node and "patternProperties" not in node:
            self._hold_names(new, node["propertyNames"])
        _mend_object(new)
        _mend_string(new)
        _mend_number(new)
        return new

    def _hold_names(self, new: dict[str, Any], names: Node) -> None:
        values = new.get("additionalProperties", True)
        if 0 < len(literals := self._brancher.literals(names)) <= self._names_left:
            self._names_left -= len(literals)
            if isinstance(values, dict):  # copies of it would multiply with each level
                self.definitions[reference := f"#/$defs/values{len(self.definitions)}"] = values
                values = {"$ref": reference}
            declared = new.get("properties", {})
            new["properties"] = {
                name: declared.get(name, values) for name in literals if isinstance(name, str)
            }
            new["additionalProperties"] = False
        elif len(branches := self._brancher.branches(names)) == 1:
            rules = {keyword: value for part in branches[0] for keyword, value in part.items()}
            if rules.keys() & {"minLength", "maxLength"}:
                rules.setdefault(
                    "pattern", rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
                )
            if rules.get("format") == "uuid":
                rules.setdefault("pattern", _UUID % "[1-8]")
            if "pattern" in rules:
                new |= {"patternProperties": {rules["pattern"]: values}, "additionalProperties": False}


def _add(new: dict[str, Any], keyword: str, value: Any) -> None:
    if keyword in new:
        new.setdefault("allOf", []).append({keyword: value})
    else:
        new[keyword] = value


def _mend_object(new: dict[str, Any]) -> None:
    if patterns := new.get("patternProperties"):
        new["patternProperties"] = {for_grammar(key)[0]: part for key, part in patterns.items()}
    properties, required = new.get("properties", {}), set(new.get("required", ()))
    optional = [name for name in properties if name not in required]
    closed = new.get("additionalProperties") is False and not patterns
    if optional and not (
        closed
        and len(optional) <= _MAX_COUNTED_OPTIONS
        and new.get("minProperties", 0) <= len(required) + 1 == new.get("maxProperties", len(required) + 1)
    ):
        new.pop("minProperties", None)
        new.pop("maxProperties", None)
    runs = (len(list(run)) for needed, run in groupby(properties, required.__contains__) if not needed)
    if not patterns and max(runs, default=0) > MAX_OPTIONAL_RUN:
        # Any of the names may then take any of the values, in any order.
        values = {json.dumps(part): part for part in map(properties.pop, optional)}
        names = "|".join(re.sub(r"[][\\.+*?(){}|^$]", r"\\\g<0>", name) for name in optional)
        new["patternProperties"] = {f"^(?:{names})$": {"anyOf": list(values.values())}}


def _mend_string(new: dict[str, Any]) -> None:
    for pattern in for_grammar(new.pop("pattern")) if "pattern" in new else ():
        _add(new, "pattern", pattern)
    if new.get("format") in _FORMATS:
        _add(new, "pattern", _FORMATS[new.pop("format")])


def _mend_number(new: dict[str, Any]) -> None:
    for sign, inclusive, exclusive in (1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum"):
        for keyword in inclusive, exclusive:
            if abs(bound := new.get(keyword, 0)) > _LARGEST_BOUND:
                del new[keyword]
                if -_NO_BOUND < sign * bound < 0:
                    _add(new, inclusive, -sign * _LARGEST_BOUND)
        # llguidance lets in the whole number at an open end that is nearer to 0 than the other end.
        if sign * new.get(exclusive, -sign) >= 0:
            bound = new.pop(exclusive)
            _add(new, inclusive, math.nextafter(bound, sign * math.inf) if bound else sign * _TINY)
    if step := new.pop("multipleOf", None):
        nearby = step, math.nextafter(min(step, _NO_BOUND), 0), math.nextafter(min(step, _NO_BOUND), math.inf)
        if exact := next((each for each in nearby if _as_read(each) == Decimal(str(step))), None):
            new["multipleOf"] = exact


def _as_read(step: float) -> Decimal | None:
    """llguidance multiplies a step by 10 until it is whole, which goes wrong for 0.07, and keeps 32 bits."""
    places = 0
    while step % 1:
        step, places = step * 10, places + 1
    return Decimal(step).scaleb(-places) if step < 2**32 / 10 and places <= 9 else None
