"""A request's body, within the limits on its size and nesting."""

from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from legato.server.errors import ApiError
from legato.server.limits import MAX_BODY_BYTES, MAX_BRACKETS, MAX_NESTING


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
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise ApiError(f"the body has more than {MAX_BRACKETS:,} opening brackets", 413)
    try:
        # Unlike the json module, this refuses lone surrogates, which no reply could repeat.
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    _check_nesting(value)
    return value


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
