"""Checks of a caller's values. Each returns the value in its plain form, or raises InputError."""

import math
import operator
import reprlib
from array import array
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from legato.errors import InputError

# The plain types come first, as a test against an abstract one is slow, and a request makes dozens.
_INTEGERS = (int, Integral)
_NUMBERS = (float, int, Real)
_LONG_LIST = 2048  # from here on, numpy repays the cache misses of its first call


def must_be(name: str, expected: str, value: object) -> InputError:
    return InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise must_be(name, "True or False", value)
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise must_be(name, f"one of {', '.join(choices)}", value)
    return value


def integer(name: str, value: object, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise must_be(name, "an integer", value)
    if minimum is not None and int(value) < minimum:
        raise must_be(name, f"at least {minimum}", value)
    if maximum is not None and int(value) > maximum:
        raise must_be(name, f"at most {maximum}", value)
    return int(value)


def number(name: str, value: object, minimum: float, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS) or not _is_finite(value):
        raise must_be(name, "a finite number", value)
    if not minimum <= float(value) <= maximum:
        span = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise must_be(name, span, value)
    return float(value)


def positive(name: str, value: object, maximum: float = math.inf) -> float:
    if (plain := number(name, value, 0, maximum)) == 0:
        raise must_be(name, "above 0", value)
    return plain


def integers(name: str, values: Any) -> list[int]:
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    if type(values) in (list, tuple) and set(map(type, values)) <= {int}:
        return list(values)
    if isinstance(values, str | bytes | Mapping):
        raise must_be(name, "a list of integers", values)
    with suppress(TypeError):
        plain = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        if bool not in map(type, plain):
            return list(map(operator.index, plain))
    raise must_be(name, "a list of integers", values)


def token_ids(name: str, values: object, vocab: int) -> list[int]:
    ids = integers(name, values)
    if ids and (min(ids) < 0 or max(ids) >= vocab):
        stray = next(token for token in ids if not 0 <= token < vocab)
        raise InputError(f"token id {stray} in {name} is outside the vocabulary, 0 to {vocab - 1}")
    return ids


def packed_token_ids(name: str, values: object, vocab: int) -> "array[int]":
    """A long list is read just once, in a fraction of the time of `token_ids`."""
    if type(values) is list and len(values) >= _LONG_LIST and type(values[0]) is int:
        import numpy as np  # here, so that --help need not wait for it

        with suppress(TypeError, OverflowError):
            (packed := array("I")).fromlist(values)
            words = np.frombuffer(packed, np.uintc)
            may_be_bools = (values[index] for index in (words < 2).nonzero()[0].tolist())
            if packed[words.argmax()] < vocab and all(type(value) is int for value in may_be_bools):
                return packed
    return array("I", token_ids(name, values, vocab))


def _is_finite(value: float | Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # an integer beyond any float
        return False
