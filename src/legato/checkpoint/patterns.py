"""Regular expressions for modules' names, as configs give them. None can stall a load."""

import math
import time
from collections.abc import Iterable

import regex

from legato.errors import CheckpointError

_SECONDS = 3  # of the CPU's time; the longest lists of real models take under one
_MOST_REPEATS = 10_000  # compiling writes each of them out


def first_matches(setting: str, patterns: Iterable[str], names: Iterable[str]) -> dict[str, int]:
    """For each name that some pattern matches whole, the index of the first that does."""
    found: dict[str, int] = {}
    left, deadline = list(names), time.process_time() + _SECONDS
    try:
        for index, pattern in enumerate(patterns):
            if math.prod(int(count) or 1 for count in regex.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
                raise ValueError("it repeats too often")
            match = regex.compile(pattern).fullmatch
            found |= {
                name: index for name in left if match(name, timeout=max(deadline - time.process_time(), 0))
            }
            left = [name for name in left if name not in found]
    except TimeoutError:
        raise CheckpointError(f"the patterns of {setting} take over {_SECONDS} s to match") from None
    except Exception as error:  # its parser raises more than regex.error
        raise CheckpointError(f"a module pattern of {setting} is invalid: {error}") from error
    return found
