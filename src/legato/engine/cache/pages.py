"""Pages with reference counts, and the prefix cache that finds full ones by their tokens."""

import hashlib
import itertools
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from legato.engine.cache.pool import Table
from legato.plan.abi import PAGE_POSITIONS

_PAGE_BYTES = PAGE_POSITIONS * array("I").itemsize


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


def root_prefix(salt: str) -> bytes:
    """What stands before a text's first page."""
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else bytes(32)


class CachedPage(NamedTuple):
    page: int
    prefix: bytes  # stands for the salt and all tokens up to the page's end; none is ever used twice


class _Found(NamedTuple):
    """A text whose pages are all cached."""

    root: bytes = b""
    tokens: bytes = b""
    hits: Sequence[CachedPage] = ()
    pages: frozenset[int] = frozenset()

    def shared_with(self, root: bytes, tokens: memoryview) -> Sequence[CachedPage]:
        def differs(index: int) -> bool:
            return not self.tokens.startswith(tokens[: (index + 1) * _PAGE_BYTES])

        count = min(len(self.hits), len(tokens) // _PAGE_BYTES) if root == self.root else 0
        return self.hits[: bisect_left(range(count), True, key=differs) if differs(count - 1) else count]


class PagePool:
    """A page is free, held by sequences, or idle: kept by the prefix cache alone, until it is evicted.

    The cache's key is a page's own tokens, and the number of the prefix before them. No digest stands in
    for either, so a hit cannot be a collision.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self._free = list(reversed(range(size)))  # a stack, so that a CPU touches as few pages as it can
        # Least recently used first. It may list held pages too: taking a long prefix out would delay it.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self.available = size  # the pages that are free or idle
        self._cache: dict[bytes, CachedPage] = {}
        self._keys: dict[int, bytes] = {}
        self._prefixes = (number.to_bytes(8) for number in itertools.count())
        self._last_found = _Found()

    def has_room(self, tables: Iterable[Table], tokens: int) -> bool:
        """For so many more tokens in each."""
        missing = sum(max(0, pages_for(table.computed + tokens) - len(table.ids)) for table in tables)
        return missing <= self.available

    def allocate(self) -> int:
        """The caller has seen that one is available."""
        if self._free:
            page = self._free.pop()
        else:
            while self.references[page := self._idle.popitem(last=False)[0]]:
                pass
            del self._cache[self._keys.pop(page)]
            if page in self._last_found.pages:
                self._last_found = _Found()
        self.references[page] = 1
        self.available -= 1
        return page

    def hold(self, page: int) -> None:
        self.hold_all([page])

    def hold_all(self, pages: Iterable[int]) -> None:
        references, woken = self.references, 0
        for page in pages:
            woken += not references[page]
            references[page] += 1
        self.available -= woken

    def release(self, page: int, evict_first: bool = False) -> None:
        self.references[page] -= 1
        if self.references[page]:
            return
        self.available += 1
        if page in self._keys:
            self._idle[page] = None
            self._idle.move_to_end(page, last=not evict_first)
        else:
            self._free.append(page)

    def refresh(self, page: int) -> None:
        """If it is idle, it is now the last to be evicted."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def match(self, root: bytes, token_ids: Sequence[int]) -> Sequence[CachedPage]:
        """A text's pages, up to one that is missing.

        A chat's next turn begins with the text found last, so one comparison spares hundreds of lookups.
        """
        tokens = _packed(token_ids, 0, len(token_ids) // PAGE_POSITIONS)
        hits = self._last_found.shared_with(root, tokens)
        if more := [*self.look_up(hits[-1].prefix if hits else root, token_ids, len(hits))]:
            hits = [*hits, *more]
            pages = frozenset([hit.page for hit in hits])
            self._last_found = _Found(root, bytes(tokens[: len(hits) * _PAGE_BYTES]), hits, pages)
        return hits

    def look_up(self, prefix: bytes, token_ids: Sequence[int], first: int) -> Iterator[CachedPage]:
        """The same from page number `first`, which follows `prefix`."""
        packed, find = bytes(_packed(token_ids, first, len(token_ids) // PAGE_POSITIONS)), self._cache.get
        for start in range(0, len(packed), _PAGE_BYTES):
            if (hit := find(prefix + packed[start : start + _PAGE_BYTES])) is None:
                return
            yield hit
            prefix = hit.prefix

    def insert(self, page: int, prefix: bytes, token_ids: Sequence[int], index: int) -> bytes:
        """Cache a text's page number `index`, unless an equal one is cached. Returns the prefix after it."""
        return self.keep(page, prefix + _packed(token_ids, index, index + 1)).prefix

    def keep(self, page: int, key: bytes) -> CachedPage:
        """Cache it under any key, unless that is taken. Returns what the key then has."""
        if key not in self._cache:
            self._cache[key] = CachedPage(page, next(self._prefixes))
            self._keys[page] = key
        return self._cache[key]

    def find(self, key: bytes) -> int | None:
        return hit.page if (hit := self._cache.get(key)) else None

    def reset_prefix_cache(self) -> None:
        self._free += (page for page in self._idle if not self.references[page])
        self._idle.clear()
        self._cache.clear()
        self._keys.clear()
        self._last_found = _Found()


def _packed(token_ids: Sequence[int], first: int, stop: int) -> memoryview:
    """The bytes of these pages' tokens. Those of a view of an array are not copied."""
    tokens = token_ids[first * PAGE_POSITIONS : stop * PAGE_POSITIONS]
    return memoryview(tokens if isinstance(tokens, memoryview) else array("I", tokens)).cast("B")
