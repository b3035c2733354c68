"""Measures the JSON that a client sends, a level at a time, so that no depth can exhaust the stack."""

from collections.abc import Iterator
from typing import Any

_CONTAINERS = (dict, list, tuple)


def levels(*values: Any) -> Iterator[list[Any]]:
    """The objects and arrays among `values`, then those in them, and so on down."""
    level = [value for value in values if isinstance(value, _CONTAINERS)]
    while level:
        yield level
        children = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for each in children for inner in each if isinstance(inner, _CONTAINERS)]


def depth_of(value: Any) -> int:
    return sum(1 for _ in levels(value))
