"""The JSON schema that makes a model call a tool."""

from collections.abc import Mapping
from typing import Any

from legato.server.parsing.tool_formats import Tools


def call_schema(tools: Tools, parallel: bool, or_answer: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A list of calls in the `BARE_LIST` format; or else, if its schema is given, an answer."""
    parts = {f"tool{index}": {"type": "object", **schema} for index, schema in enumerate(tools.values())}
    calls = [_call(name, f"#/$defs/{part}") for name, part in zip(tools, parts, strict=True)]
    schema: dict[str, Any] = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if not parallel:
        schema["maxItems"] = 1
    if or_answer is not None:
        parts["answer"] = dict(or_answer)
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return schema | {"$defs": {name: _moved(part, f"#/$defs/{name}") for name, part in parts.items()}}


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": {"$ref": arguments}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _moved(schema: Any, root: str) -> Any:
    """A schema's references start from its root, which is now a part of another schema."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(moved.get("$id"), str):
        del moved["$id"]  # it would start a root of its own
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved
