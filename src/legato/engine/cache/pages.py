"""Hands out the pages of the KV pool, and remembers what the full ones hold."""

import hashlib
import itertools
import struct
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from legato.plan.abi import PAGE_POSITIONS

_TOKENS = struct.Struct(f"{PAGE_POSITIONS}i")


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


@dataclass
class PageTable:
    """One sequence's pages. The first `sealed` are full and known to the cache, and never written again."""

    pages: list[int] = field(default_factory=list)
    sealed: int = 0
    prefix: bytes = b""  # stands for the salt and all the tokens of the sealed pages


class _Cached(NamedTuple):
    page: int
    prefix: bytes  # stands for the salt and all tokens up to the page's end; none is ever used twice


class PagePool:
    """A page is free, held by tables, or idle: held by the prefix cache alone, until its room is needed.

    The cache's key is a page's own tokens, and the number of the prefix before them. No digest stands in
    for either, so a hit cannot be a collision. Before the first page stands the SHA-256 of the caller's salt.
    """

    def __init__(self, size: int, caching: bool) -> None:
        self.size = size
        # A draft model's pool has the same page ids. These are the leading positions that it has of each.
        self.draft_filled = [0] * size
        self._caching = caching
        self._free = list(reversed(range(size)))  # a stack, so that a CPU touches as few pages as it can
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * size
        self._cache: dict[bytes, _Cached] = {}
        self._keys: dict[int, bytes] = {}
        self._prefixes = (number.to_bytes(8) for number in itertools.count())

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def open(
        self, positions: int, reusable: Sequence[int] = (), spare: int = 0, salt: str = ""
    ) -> PageTable | None:
        """A table that starts with what the cache has of `reusable`, or None unless `spare` pages remain."""
        root = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        hits = self._look_up(root, reusable)
        already_held = sum(self._holders[hit.page] > 0 for hit in hits)
        if pages_for(positions) - already_held + spare > self.available:
            return None
        table = PageTable([hit.page for hit in hits], len(hits), hits[-1].prefix if hits else root)
        for page in table.pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
        self.resize(table, positions)
        return table

    def resize(self, table: PageTable, positions: int) -> None:
        """Cover just `positions`. The caller has seen that enough pages are available."""
        length = pages_for(positions)
        while len(table.pages) < length:
            page = self._free.pop() if self._free else self._evict()
            self._holders[page], self.draft_filled[page] = 1, 0
            table.pages.append(page)
        # Last page first: the end of a text is then evicted before its start, which it is useless without.
        while len(table.pages) > length:
            self._let_go(table.pages.pop())
        if used := positions % PAGE_POSITIONS:  # the draft model may have read picks that were then dropped
            last = table.pages[-1]
            self.draft_filled[last] = min(self.draft_filled[last], used)

    def seal(self, table: PageTable, token_ids: Sequence[int], written: int) -> None:
        """Offer the cache the pages that the first `written` tokens have filled."""
        while self._caching and table.sealed < written // PAGE_POSITIONS:
            key, page = _key(table.prefix, token_ids, table.sealed), table.pages[table.sealed]
            if key not in self._cache:
                self._cache[key] = _Cached(page, next(self._prefixes))
                self._keys[page] = key
            table.prefix = self._cache[key].prefix
            table.sealed += 1

    def clear_cache(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._cache.clear()
        self._keys.clear()

    def _look_up(self, prefix: bytes, token_ids: Sequence[int]) -> list[_Cached]:
        hits: list[_Cached] = []
        for index in range(len(token_ids) // PAGE_POSITIONS):
            if (hit := self._cache.get(_key(prefix, token_ids, index))) is None:
                break
            hits.append(hit)
            prefix = hit.prefix
        return hits

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._cache[self._keys.pop(page)]
        return page

    def _let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._keys:
            self._idle[page] = None
        else:
            self._free.append(page)


def _key(prefix: bytes, token_ids: Sequence[int], index: int) -> bytes:
    return prefix + _TOKENS.pack(*token_ids[index * PAGE_POSITIONS : (index + 1) * PAGE_POSITIONS])
