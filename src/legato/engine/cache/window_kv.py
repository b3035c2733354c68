"""Windowed KV: a sequence keeps only the pages that its next position can see."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from legato.engine.cache.full_kv import FullKvPool
from legato.engine.cache.pages import PagePool, pages_for, root_prefix
from legato.engine.cache.pool import StatePool, Table
from legato.model.graph import KvState
from legato.plan.abi import PAGE_POSITIONS

_BLOCK_PAGES = 2  # prefill reads keys in blocks of 128, so it needs all of the window's first block
CHUNK_PAGES = 32  # room for a prompt's chunks to be long enough to run at full speed


def longest_window(states: Iterable[KvState]) -> int:
    """Their pages share ids, so all keep what that one needs. 0 if none has a window."""
    return max((state.window or 0 for state in states), default=0)


def first_page(window: int, position: int) -> int:
    """The earliest that the input at `position` needs."""
    return max(0, position + 1 - window) // (_BLOCK_PAGES * PAGE_POSITIONS) * _BLOCK_PAGES


def sequence_pages(window: int) -> int:
    """The most that a sequence needs in order to go on."""
    return pages_for(window - 1) + _BLOCK_PAGES


@dataclass
class WindowTable(Table):
    """`ids` has an entry for every page of the sequence, but those before `first` are no longer its own."""

    first: int = 0
    cached: int = 0  # the leading pages that the prefix cache has been offered
    prefix: bytes = b""  # stands for the salt and all the tokens of those pages
    kept_ahead: int = 0  # the positions that admission made room for


class WindowKvPool(StatePool[WindowTable]):
    """A prefix hit needs every page of the window before it: that is this kind's snapshot.

    A page is cached under the full pool's name for the text up to its end. Any page that prefill wrote stays
    cached while there is room, but those of snapshots are the last to be evicted.
    """

    row_field = "window_pages"

    def __init__(self, window: int, pages: int, full: FullKvPool) -> None:
        self.pages = PagePool(pages)
        self._window, self._full = window, full.pages
        self._in_snapshots: set[int] = set()

    def match(self, token_ids: Sequence[int], salt: str) -> WindowTable:
        hits = self._full.match(root := root_prefix(salt), token_ids)
        count, found = len(hits), list[int]()  # the pages before `count`, the last first
        while len(found) < count - (first := first_page(self._window, count * PAGE_POSITIONS)):
            if (page := self.pages.find(hits[index := count - len(found) - 1].prefix)) is None:
                count, found = index, []
            else:
                found.append(page)
        prefix = hits[count - 1].prefix if count else root
        return WindowTable([0] * first + found[::-1], count * PAGE_POSITIONS, first, count, prefix)

    def can_admit(self, table: WindowTable, length: int, running: int) -> bool:
        shared = sum(self.pages.references[page] > 0 for page in table.ids[table.first :])
        needed = min(pages_for(length) - table.first, sequence_pages(self._window)) - shared
        # The others' next tokens and the next chunk need room too.
        spare = running and running + min(CHUNK_PAGES, self.pages.size // 4)
        return needed + spare <= self.pages.available

    def admit(self, table: WindowTable, length: int) -> None:
        for page in table.ids[table.first :]:
            self.pages.hold(page)
        self._in_snapshots.update(table.ids[table.first :])
        table.kept_ahead = min(length, (table.first + sequence_pages(self._window)) * PAGE_POSITIONS)
        self.reserve(table, table.kept_ahead - table.computed)

    def can_reserve(self, tables: list[WindowTable], tokens: int) -> int:
        """Short of room, it grants up to the end of some table's page, where a prompt may be cut."""
        if self.pages.has_room(tables, tokens):
            return tokens
        to_page_end = min(PAGE_POSITIONS - table.computed % PAGE_POSITIONS for table in tables)
        ends = range(to_page_end, tokens, PAGE_POSITIONS)
        return next((end for end in reversed(ends) if self.pages.has_room(tables, end)), 0)

    def reserve(self, table: WindowTable, tokens: int) -> None:
        for _ in range(pages_for(table.computed + tokens) - len(table.ids)):
            table.ids.append(self.pages.allocate())
            self._in_snapshots.discard(table.ids[-1])

    def cache(self, table: WindowTable, token_ids: Sequence[int]) -> None:
        """The full pool has just cached the same pages, unless caching is off."""
        whole = table.computed // PAGE_POSITIONS
        hits = self._full.look_up(table.prefix, token_ids, table.cached)
        for _, prefix in islice(hits, whole - table.cached):
            page = self.pages.keep(table.ids[table.cached], prefix).page
            if any(self._is_in_window(table.cached, position) for position in table.snapshots):
                self._in_snapshots.add(page)
                self.pages.refresh(page)
            table.cached, table.prefix = table.cached + 1, prefix

    def trim(self, table: WindowTable) -> None:
        for _ in range(len(table.ids) - pages_for(max(table.computed, table.kept_ahead))):
            self._release(table.ids.pop())
        self._release_before(table, first_page(self._window, table.computed))

    def free(self, table: WindowTable) -> None:
        self._release_before(table, len(table.ids))

    def reset_prefix_cache(self) -> None:
        self.pages.reset_prefix_cache()
        self._in_snapshots.clear()

    def _is_in_window(self, index: int, position: int) -> bool:
        return first_page(self._window, position) <= index < position // PAGE_POSITIONS

    def _release_before(self, table: WindowTable, index: int) -> None:
        for page in reversed(table.ids[table.first : index]):  # a text's end is then evicted before its start
            self._release(page)
        table.first = max(table.first, index)

    def _release(self, page: int) -> None:
        self.pages.release(page, evict_first=page not in self._in_snapshots)
