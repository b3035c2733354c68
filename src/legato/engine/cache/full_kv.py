"""Full KV: a sequence keeps a page for every `PAGE_POSITIONS` of its positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from legato.config import EngineConfig
from legato.engine.cache.pages import PagePool, pages_for, root_prefix
from legato.engine.cache.pool import StatePool, Table
from legato.model.graph import KvState
from legato.plan.abi import PAGE_POSITIONS


@dataclass
class PageTable(Table):
    cached: int = 0  # the leading pages that are full, known to the prefix cache, and never written again
    prefix: bytes = b""  # stands for the salt and all the tokens of those pages
    admitted_length: int = 0  # pages for these tokens stay between the chunks of their prefill


class FullKvPool(StatePool[PageTable]):
    row_field = "pages"

    def __init__(self, states: list[KvState], pages: int, config: EngineConfig) -> None:
        self.pages = PagePool(pages)
        # A draft model's KV has the same page ids. These are the leading positions that it has of each.
        self.draft_filled = [0] * pages
        self._caching = config.enable_prefix_caching

    def match(self, token_ids: Sequence[int], salt: str) -> PageTable:
        root = root_prefix(salt)
        hits = self.pages.match(root, token_ids)
        prefix = hits[-1].prefix if hits else root
        return PageTable([hit.page for hit in hits], len(hits) * PAGE_POSITIONS, len(hits), prefix)

    def can_admit(self, table: PageTable, length: int, running: int) -> bool:
        # A spare page for each running sequence, or the newcomer would be preempted within a few tokens.
        missing = pages_for(length) + running - self.pages.available
        return missing <= 0 or missing <= sum(self.pages.references[page] > 0 for page in table.ids)

    def admit(self, table: PageTable, length: int) -> None:
        self.pages.hold_all(table.ids)
        table.admitted_length = length
        self.reserve(table, length - table.computed)

    def can_reserve(self, tables: list[PageTable], tokens: int) -> int:
        if self.pages.has_room(tables, tokens):
            return tokens
        to_page_end = min(PAGE_POSITIONS - table.computed % PAGE_POSITIONS for table in tables)
        return min(tokens, to_page_end) if self.pages.has_room(tables, 1) else 0

    def reserve(self, table: PageTable, tokens: int) -> None:
        for _ in range(pages_for(table.computed + tokens) - len(table.ids)):
            page = self.pages.allocate()
            self.draft_filled[page] = 0
            table.ids.append(page)

    def cache(self, table: PageTable, token_ids: Sequence[int]) -> None:
        while self._caching and table.cached < table.computed // PAGE_POSITIONS:
            table.prefix = self.pages.insert(table.ids[table.cached], table.prefix, token_ids, table.cached)
            table.cached += 1

    def trim(self, table: PageTable) -> None:
        self._truncate(table, max(table.computed, table.admitted_length))

    def free(self, table: PageTable) -> None:
        self._truncate(table, 0)

    def reset_prefix_cache(self) -> None:
        self.pages.reset_prefix_cache()

    def _truncate(self, table: PageTable, length: int) -> None:
        # Last page first: the end of a text is then evicted before its start, which it is useless without.
        for _ in range(len(table.ids) - pages_for(length)):
            self.pages.release(table.ids.pop())
        if used := length % PAGE_POSITIONS:  # the draft model may have read tokens that were then dropped
            last = table.ids[-1]
            self.draft_filled[last] = min(self.draft_filled[last], used)
