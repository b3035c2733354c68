"""Recurrent state: a sequence keeps one slot, and the prefix cache keeps snapshots in the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from legato.backends.protocol import Backend
from legato.engine.cache.full_kv import FullKvPool
from legato.engine.cache.pages import PagePool, root_prefix
from legato.engine.cache.pool import StatePool, Table
from legato.plan.abi import PAGE_POSITIONS


@dataclass
class SlotTable(Table):
    """Until admission, `ids` has the slot of the snapshot that was matched, if any."""

    root: bytes = b""
    pending: list[tuple[int, int]] = field(default_factory=list)  # the next prefill's snapshots, and slots
    keys: dict[int, bytes] = field(default_factory=dict)  # of the snapshots that it has cached, by position


class RecurrentPool(StatePool[SlotTable]):
    """A snapshot is cached under the full pool's name for the text before it, and evicted as a page is.

    Any snapshot gives way to a sequence, and a prompt goes without one if every slot is held.
    """

    row_field = "slot"

    def __init__(self, slots: int, full: FullKvPool, caching: bool) -> None:
        self.slots = PagePool(slots)
        # A draft model's state has the same slots. This is the position that it has reached in each.
        self.draft_computed = [0] * slots
        self._full, self._caching = full.pages, caching
        self._backends: list[Backend] = []

    def attach(self, backend: Backend) -> None:
        backend.resize_slots(self.slots.size)
        self._backends.append(backend)

    def row_fields(self, table: SlotTable) -> dict[str, Any]:
        return {"slot": table.ids[0], "snapshots": table.pending}

    def match(self, token_ids: Sequence[int], salt: str) -> SlotTable:
        table = SlotTable(root=root_prefix(salt))
        hits = self._full.match(table.root, token_ids)
        for index in reversed(range(len(hits))):
            if (slot := self.slots.find(hits[index].prefix)) is not None:
                table.ids, table.computed = [slot], (index + 1) * PAGE_POSITIONS
                table.keys = {table.computed: hits[index].prefix}
                break
        return table

    def can_admit(self, table: SlotTable, length: int, running: int) -> bool:
        return self.slots.available > 0

    def admit(self, table: SlotTable, length: int) -> None:
        """If the snapshot has the last slot, the sequence takes that over."""
        source = table.ids.pop() if table.ids else None
        if source is not None:
            self.slots.refresh(source)
        table.ids.append(slot := self.slots.allocate())
        self.draft_computed[slot] = 0 if source is None else self.draft_computed[source]
        if source is not None and source != slot:
            for backend in self._backends:
                backend.copy_slot(source, slot)

    def can_reserve(self, tables: list[SlotTable], tokens: int) -> int:
        return tokens

    def reserve(self, table: SlotTable, tokens: int) -> None:
        """The latest snapshots come first, as they save the most."""
        self._release_pending(table)
        for position in sorted(table.snapshots, reverse=True) if self._caching else ():
            if table.computed < position <= table.computed + tokens and self.slots.available:
                table.pending.insert(0, (position, self.slots.allocate()))

    def cache(self, table: SlotTable, token_ids: Sequence[int]) -> None:
        """The full pool has just cached the same tokens."""
        if not table.pending:
            return
        hits = self._full.match(table.root, token_ids[: table.computed])
        for position, slot in table.pending:
            if position <= len(hits) * PAGE_POSITIONS:
                table.keys[position] = hits[position // PAGE_POSITIONS - 1].prefix
                self.slots.keep(slot, table.keys[position])
                self.draft_computed[slot] = 0

    def trim(self, table: SlotTable) -> None:
        self._release_pending(table)
        (slot,) = table.ids  # the draft model may have read tokens that were then dropped
        self.draft_computed[slot] = min(self.draft_computed[slot], table.computed)

    def free(self, table: SlotTable) -> None:
        self._release_pending(table)
        self.slots.release(table.ids[0])

    def reset_prefix_cache(self) -> None:
        self.slots.reset_prefix_cache()

    def draft_snapshots(self, table: Table, start: int, end: int) -> list[tuple[int, int]]:
        """Those of its snapshots that are still cached, and that the draft model passes in this prefill."""
        assert isinstance(table, SlotTable)
        found = ((position, self.slots.find(key)) for position, key in table.keys.items())
        return [(position, slot) for position, slot in found if slot is not None and start < position <= end]

    def _release_pending(self, table: SlotTable) -> None:
        for _, slot in table.pending:
            self.slots.release(slot)
        table.pending.clear()
