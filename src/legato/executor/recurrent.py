"""The memory behind the pool of recurrent states: a slot for each running sequence, and for each snapshot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from legato.executor.chunk import Row
from legato.model.graph import Graph, RecurrentState
from legato.plan.recurrent import LOG_POSITIONS, head_bytes, head_fields, slot_bytes


class RecurrentStore:
    """A slot may hold anything at first: a sequence at position 0 reads nothing of it."""

    def __init__(self, graph: Graph, device: torch.device | str) -> None:
        self._states = graph.recurrent_states
        self.data = torch.empty(1, slot_bytes(graph), dtype=torch.uint8, device=device)
        self.saved: dict[int, Tensor] = {}  # copies of slots, for backends/rewinding.py

    def resize(self, slots: int) -> None:
        """It keeps nothing."""
        shape = slots, self.data.shape[1]
        self.data = self.data.new_empty(0)  # first, since both may not fit
        self.data = self.data.new_empty(shape)

    def copy(self, source: int, target: int) -> None:
        self.data[target].copy_(self.data[source])

    def heads(self, state: RecurrentState, slot: int) -> dict[str, Tensor]:
        """A view of each of that state's fields in one slot, by head."""
        start = sum(each.heads * head_bytes(each) for each in self._states[: state.index])
        records = self.data[slot, start : start + state.heads * head_bytes(state)].view(state.heads, -1)
        return {
            name: records[:, offset : offset + nbytes].view(getattr(torch, dtype)).view(-1, *shape)
            for name, (offset, nbytes, dtype, shape) in head_fields(state).items()
        }

    def check(self, rows: Sequence[Row]) -> None:
        """Of the sequences of one call."""
        if not self._states:
            return
        slots = [slot for row in rows for slot in (row.slot, *(slot for _, slot in row.snapshots))]
        if len(set(slots)) < len(slots) or not all(0 <= slot < len(self.data) for slot in slots):
            raise ValueError(
                f"each row and snapshot needs its own of the {len(self.data)} slots, not {slots}"
            )

    def most_tokens(self, rows: Sequence[Row], tokens: int) -> int:
        """How many of `tokens` a launch can decode, and still return to every anchor."""
        left = [row.anchor + LOG_POSITIONS - row.position for row in rows if row.anchor is not None]
        if not (self._states and left):
            return tokens
        if min(left) < 1:
            raise ValueError(f"a row cannot go more than {LOG_POSITIONS} positions past its anchor")
        return min(tokens, *left)
