"""Pages with reference counts, and the prefix cache that finds full ones by their tokens."""

import hashlib
import itertools
import struct
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from legato.plan.abi import PAGE_POSITIONS

_TOKENS = struct.Struct(f"{PAGE_POSITIONS}i")


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


def root_prefix(salt: str) -> bytes:
    """What stands before a text's first page."""
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest()


class CachedPage(NamedTuple):
    page: int
    prefix: bytes  # stands for the salt and all tokens up to the page's end; none is ever used twice


class PagePool:
    """A page is free, held by sequences, or idle: kept by the prefix cache alone, until it is evicted.

    The cache's key is a page's own tokens, and the number of the prefix before them. No digest stands in
    for either, so a hit cannot be a collision.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self._free = list(reversed(range(size)))  # a stack, so that a CPU touches as few pages as it can
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cache: dict[bytes, CachedPage] = {}
        self._keys: dict[int, bytes] = {}
        self._prefixes = (number.to_bytes(8) for number in itertools.count())

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self) -> int:
        """The caller has seen that one is available."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._cache[self._keys.pop(page)]
        self.references[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.references[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if self.references[page]:
            return
        if page in self._keys:
            self._idle[page] = None
        else:
            self._free.append(page)

    def look_up(self, prefix: bytes, token_ids: list[int]) -> Iterator[CachedPage]:
        """The leading pages of a text, up to the first that is missing."""
        for index in range(len(token_ids) // PAGE_POSITIONS):
            if (hit := self._cache.get(_key(prefix, token_ids, index))) is None:
                return
            yield hit
            prefix = hit.prefix

    def insert(self, page: int, prefix: bytes, token_ids: list[int], index: int) -> bytes:
        """Cache a text's page number `index`, unless an equal one is cached. Returns the prefix after it."""
        key = _key(prefix, token_ids, index)
        if key not in self._cache:
            self._cache[key] = CachedPage(page, next(self._prefixes))
            self._keys[page] = key
        return self._cache[key].prefix

    def reset_prefix_cache(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._cache.clear()
        self._keys.clear()


def _key(prefix: bytes, token_ids: list[int], index: int) -> bytes:
    return prefix + _TOKENS.pack(*token_ids[index * PAGE_POSITIONS : (index + 1) * PAGE_POSITIONS])
