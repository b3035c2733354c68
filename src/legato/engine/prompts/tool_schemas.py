"""gpt-oss's and Gemma 4's templates respell a tool's schema, and leave out what their spelling lacks.

A model cannot fill in an argument that it sees as `any`, so such a part goes into its description as JSON.
"""

import json
from collections.abc import Callable
from typing import Any

from legato.engine.nesting import levels
from legato.engine.prompts.messages import function_of

_NUMBER = 7654321
_NAME = f"a_name_as_long_as_those_of_a_few_properties_together_{_NUMBER}"
_OBJECT = {"type": "object", "properties": {_NAME: {"type": "string"}}}
# By keyword, the schema of an argument that has the number nowhere else.
_PROBES: dict[str, dict[str, Any]] = {
    **{keyword: {keyword: [_OBJECT]} for keyword in ("allOf", "anyOf", "oneOf")},
    "$ref": {"$ref": f"#/$defs/{_NAME}"},
    "const": {"const": _NUMBER},
    "enum": {"type": "integer", "enum": [_NUMBER]},
    "items": {"type": "array", "items": _OBJECT},
    "prefixItems": {"type": "array", "prefixItems": [_OBJECT]},
    "additionalProperties": {"type": "object", "properties": {}, "additionalProperties": _OBJECT},
}
_AT_TOP = {"$defs", "definitions", *_PROBES}  # a template that leaves out the first shows only properties


def hidden_keywords(prompt_with: Callable[[dict[str, Any]], str]) -> frozenset[str]:
    """`prompt_with` renders a question with one tool."""

    def shows(**parameters: Any) -> bool:
        function = {"name": "f", "description": "f", "parameters": {"type": "object", **parameters}}
        return str(_NUMBER) in prompt_with({"type": "function", "function": function})

    hidden = {keyword for keyword, schema in _PROBES.items() if not shows(properties={"x": schema})}
    return frozenset(hidden if shows(properties={}, **{"$defs": {"x": _OBJECT}}) else hidden | {"$defs"})


def with_schemas_quoted(tool: dict[str, Any], hidden: frozenset[str]) -> dict[str, Any]:
    function = function_of(tool)
    if not (isinstance(function, dict) and isinstance(parameters := function.get("parameters"), dict)):
        return tool
    if isinstance(properties := parameters.get("properties"), dict):
        quoted = {
            name: _quote(part, part) if isinstance(part, dict) and _has_any(part, hidden) else part
            for name, part in properties.items()
        }
        function = function | {"parameters": parameters | {"properties": quoted}}
    rest = {keyword: parameters[keyword] for keyword in _keywords(parameters) if keyword in _AT_TOP}
    if rest and "$defs" in hidden:
        function = _quote(function, rest)
    return tool | {"function": function} if "function" in tool else function


def _has_any(schema: object, keywords: frozenset[str]) -> bool:
    nodes = (node for level in levels(schema) for node in level if isinstance(node, dict))
    return any(not keywords.isdisjoint(_keywords(node)) for node in nodes)


def _keywords(node: dict[str, Any]) -> list[str]:
    """Without the uses that every spelling has: an enum of strings, a list of scalars, a closed object."""
    items = node.get("items")
    plain = {
        "enum": node.get("type") == "string",
        "items": not (isinstance(items, dict) and "properties" in items),
        "additionalProperties": isinstance(node.get("additionalProperties"), bool),
    }
    return [keyword for keyword in node if not plain.get(keyword)]


def _quote(described: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    rules = {keyword: value for keyword, value in schema.items() if keyword not in ("description", "title")}
    text = f"{described.get('description') or ''} JSON Schema: {json.dumps(rules, ensure_ascii=False)}"
    return described | {"description": text.lstrip()}
