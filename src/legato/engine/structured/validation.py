"""The final check of a reply against its schema. It runs in the sandbox, as its cost has no other bound."""

import json
import math
import re
import sys
import warnings
from collections.abc import Hashable, Iterator
from datetime import date
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, _keywords, _utils, exceptions, validators

_SHOWN_CHARACTERS = 200


def find_miss(schema: dict[str, Any], text: str) -> str | None:
    # These settings reach no further than the sandbox's process.
    _keywords.re = _utils.re = SimpleNamespace(search=_search)  # type: ignore[attr-defined]
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(10_000)
    re.purge()  # or the time of this check would show which patterns other callers have
    regex.purge()
    try:
        value = json.loads(text)
    except ValueError as error:
        return f"is not JSON: {error}"
    keywords = {"multipleOf": _multiple_of, "uniqueItems": _unique_items, "format": _format}
    validator = validators.extend(Draft202012Validator, keywords)(schema)  # type: ignore[no-untyped-call]
    try:
        miss = exceptions.best_match(validator.iter_errors(value))
    except re.error as error:
        return f"cannot be checked against its schema's pattern: {error}"
    if miss is None:
        return None
    rule, path, reason = miss.validator or "false", _cut(miss.json_path), _cut(miss.message)
    return f"breaks its schema's rule {rule} at {path}: {reason}"


def _cut(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _search(pattern: str, text: str) -> object:
    r"""As jsonschema searches, except that `regex` reads what `re` cannot, such as \p{L} and [[:alpha:]]."""
    try:
        with warnings.catch_warnings(action="error"):
            return re.search(pattern, text)
    except (re.error, Warning, OverflowError):
        try:
            return regex.search(pattern, text)
        except regex.error as error:
            raise re.error(f"{_cut(pattern)}: {error}") from None


def _multiple_of(validator: Any, step: float, value: Any, schema: object) -> Iterator[Exception]:
    """In decimals, as JSON means them. jsonschema divides floats, and so refuses 19.99 for 0.01."""
    if validator.is_type(value, "number") and (
        abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
    ):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(validator: Any, unique: bool, value: Any, schema: object) -> Iterator[Exception]:
    """jsonschema compares each pair of objects."""
    if unique and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError(f"{value!r} has an item twice")


def _format(validator: Any, name: str, value: Any, schema: object) -> Iterator[Exception]:
    """The grammar holds a date's shape, but knows no leap years."""
    if name in ("date", "date-time") and isinstance(value, str):
        try:
            date.fromisoformat(value[:10])
        except ValueError:
            yield ValidationError(f"{value!r} is not a day of the calendar")


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return isinstance(value, bool), value  # True equals 1 only in Python
