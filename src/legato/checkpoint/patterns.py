"""Regular expressions for modules' names, as configs give them. None can stall a load."""

import math
import time
from collections.abc import Iterable

import regex

from legato.errors import CheckpointError

_SECONDS = 20  # of this thread's time: ten times what 1,700 names take in a model of 6,000 experts
_SECONDS_A_NAME = 2
_MOST_REPEATS = 10_000  # compiling writes each of them out


def first_matches(setting: str, patterns: Iterable[str], names: Iterable[str]) -> dict[str, int]:
    """For each name that some pattern matches whole, the index of the first that does."""
    found: dict[str, int] = {}
    left, deadline = list(names), time.thread_time() + _SECONDS
    try:
        for index, pattern in enumerate(patterns):
            if math.prod(int(count) or 1 for count in regex.findall(r"\{(\d+)", pattern)) > _MOST_REPEATS:
                raise ValueError("it repeats too often")
            match = regex.compile(pattern).fullmatch
            for name in left:
                if match(name, timeout=max(0, min(_SECONDS_A_NAME, deadline - time.thread_time()))):
                    found[name] = index
            left = [name for name in left if name not in found]
    except TimeoutError:
        raise CheckpointError(f"the patterns of {setting} take too long to match") from None
    except Exception as error:  # its parser raises more than regex.error
        raise CheckpointError(f"a module pattern of {setting} is invalid: {error}") from error
    return found
