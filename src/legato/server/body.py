"""A request's body, within the limits on its size and nesting."""

import json
from codecs import BOM_UTF8
from json.decoder import scanstring  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from legato.server.errors import ApiError
from legato.server.limits import BYTES_AT_ONCE, MAX_BODY_BYTES, MAX_MARKS, MAX_NESTING, VALUES_AT_ONCE


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():  # a chunked body declares no length
            body += chunk
            _check_size(len(body))
    except ClientDisconnect:
        raise ApiError("the body ended early") from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    for marks, most in MAX_MARKS.items():
        if len(body) > most and sum(map(body.count, marks.encode())) > most:
            raise ApiError(f"the body has more than {most:,} of the characters {marks!r}", 413)
    try:
        value = _parse(body.removeprefix(BOM_UTF8))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    _check_nesting(value)
    return value


def _parse(body: bytes) -> Any:
    """Either way it refuses NaN, and lone surrogates, which no reply could repeat."""
    if len(body) <= BYTES_AT_ONCE and body.count(b",") <= VALUES_AT_ONCE:
        return from_json(body, allow_inf_nan=False)
    # The parser that is written in Python is far slower, but it lets other threads have the GIL.
    decoder: Any = json.JSONDecoder(parse_constant=_refuse_constant, object_pairs_hook=_object)
    decoder.parse_string = _string
    decoder.scan_once = py_make_scanner(decoder)
    return decoder.decode(body.decode())


def _string(text: str, start: int, strict: bool) -> tuple[str, int]:
    value, end = scanstring(text, start, strict)
    return _encodable(value), end


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_encodable(key): value for key, value in pairs}


def _encodable(text: str) -> str:
    text.encode()
    return text


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is larger than {MAX_BODY_BYTES:,} bytes", 413)


def _check_nesting(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for values in children for inner in values if isinstance(inner, dict | list)]
        if not level:
            return
    raise ApiError(f"the body is nested more than {MAX_NESTING} deep")
