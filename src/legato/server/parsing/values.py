"""Reads the JSON, or Python's spelling of it, in which a model writes arguments."""

import json
import re
from typing import Any

from legato.engine.nesting import depth_of
from legato.engine.prompts.messages import MAX_NESTING
from legato.server.parsing.cursor import Cursor, MalformedError, Reading

MAX_DEPTH = MAX_NESTING - 3  # of a call, which must fit the three levels of a message when it comes back

_UNQUOTED = re.compile(r"[\w\s,:.+-]*")  # all that stands between strings and brackets
_IN_STRING = re.compile(r'[^"\\]*')
_IN_PYTHON_STRING = re.compile(r"""[^"'\\\n]*""")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TUPLE_BRACKETS = {"(": "[", ")": "]"}
_INTEGER_KEY = re.compile(r"(?<![\w.-])(-?\d++)\s*+:")
_NUMBER = re.compile(r"([+-]?)(?=\.?\d)0*+(\d*+)(?:\.(\d*+))?")


def read_json(cursor: Cursor, level: int = 0, python: bool = False) -> Reading[Any]:
    """An object or an array, at that `level` within a call.

    It is read by its brackets, since its strings may hold any marker. It stops where the text cannot go on
    as JSON, so that a broken call does not swallow the next.
    """
    parts: list[str] = []
    depth, previous = 0, "["
    while True:
        unquoted = (yield from cursor.read_run(_UNQUOTED)).strip()
        if previous in "\"']}" and unquoted[:1] not in ",:":
            raise MalformedError
        previous, sign = unquoted[-1:] or previous, (yield from cursor.peek())
        sign = _TUPLE_BRACKETS.get(sign, sign) if python else sign
        may_open = previous in "[{,:" and level + depth < MAX_DEPTH
        if not sign or sign not in "]}" + ("[{\"'" if python else '[{"') * may_open:
            raise MalformedError
        cursor.at += 1
        if python:
            unquoted = _respell(unquoted.removesuffix(",") if sign in "]}" else unquoted)
        parts += unquoted, (yield from _read_string(cursor, sign, python)) if sign in "\"'" else sign
        depth += (sign in "[{") - (sign in "]}")
        if depth <= 0:
            return _load_json("".join(parts))
        previous = sign


def _load_json(text: str) -> Any:
    """The value of `text`, if it can be written as JSON in UTF-8 again. Line breaks in strings are let by."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


def load_nested(text: str, level: int) -> Any:
    """JSON that `read_json` has not seen, at that `level` within a call."""
    if level + depth_of(value := _load_json(text)) > MAX_DEPTH:
        raise MalformedError
    return value


def load_value(text: str, loosely: bool) -> Any:
    """An XML parameter's JSON, or a constant as Jinja writes it. `loosely` adds TRUE, 007 and .5."""
    if loosely and (constant := text.strip().capitalize()) in _PYTHON_CONSTANTS:
        text = constant
    elif loosely and (number := _NUMBER.fullmatch(text.strip())):
        sign, whole, fraction = number.groups()
        text = f"{sign.strip('+')}{whole or 0}" + (f".{fraction}" if fraction else "")
    return load_nested(_PYTHON_CONSTANTS.get(text.strip(), text), level=2)


def _respell(unquoted: str) -> str:
    for constant, word in _PYTHON_CONSTANTS.items():
        unquoted = unquoted.replace(constant, word)
    return _INTEGER_KEY.sub(r'"\1":', unquoted)


def _read_string(cursor: Cursor, quote: str, python: bool) -> Reading[str]:
    """What follows an opening quote, as a string of JSON."""
    parts = ['"']
    while True:
        parts.append((yield from cursor.read_run(_IN_PYTHON_STRING if python else _IN_STRING)))
        sign = yield from cursor.take(1)
        if sign == quote:
            return "".join(parts) + '"'
        if sign in ("", "\n"):
            raise MalformedError
        if sign == "\\":
            sign += yield from cursor.take(1)
        parts.append((yield from _respell_escape(cursor, sign)) if python else sign)


def _respell_escape(cursor: Cursor, sign: str) -> Reading[str]:
    if digits := {r"\x": 2, r"\U": 8}.get(sign):
        try:
            return json.dumps(chr(int((yield from cursor.take(digits)), 16)))[1:-1]
        except (ValueError, OverflowError):
            raise MalformedError from None
    return {'"': r"\"", r"\'": "'"}.get(sign, sign)
