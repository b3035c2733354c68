"""The budget of a worker's shared memory: what the ops need, and the rest for the ring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from legato.plan.abi import CONSUMER_WARPS, SLOT_BYTES, TILE_COLUMNS, is_wide
from legato.plan.drafts import shortlist_bytes
from legato.plan.head_shapes import head_shapes
from legato.plan.layout import round_up
from legato.plan.stage import Stage

MIN_SLOTS = 2
MAX_SLOTS = 16
SLOT_ALIGNMENT = 128
_SMALL_FIELDS_BYTES = 1024  # barriers, flags, softmax statistics; the kernel asserts that they fit
_ROW_STATE_BYTES = 32
_DRAFT_STATE_BYTES = 40  # for each row, beside a word for each shape of heads
_PROPOSAL_BYTES = 12  # more for each row, with a trained draft
_NO_ROUTING_BYTES = 40  # for each row, of a table of routes that is never used


@dataclass(frozen=True)
class SharedMemory:
    slots: int
    staged_bytes: int  # each warp's own, for its columns of an input or a norm weight
    residual_rows: int
    total_bytes: int


def input_bytes(columns: int) -> int:
    """What one warp needs to stage its part of a bf16 vector."""
    return 2 * round_up(columns, TILE_COLUMNS) // CONSUMER_WARPS


def staged_columns(stages: Sequence[Stage[Any]], width: int) -> int:
    return max(stage.staged_columns(width) for stage in stages)


def work_bytes(stages: Sequence[Stage[Any]], width: int, staged_bytes: int, speculative: bool) -> int:
    """The piece in which the ops take turns."""
    return max(stage.work_bytes(width, staged_bytes, speculative) for stage in stages)


def fixed_bytes(
    stages: Sequence[Stage[Any]], width: int, staged_bytes: int, residual_rows: int, speculative: bool
) -> int:
    """Everything but the ring."""
    routing = max(stage.row_bytes() for stage in stages) or _NO_ROUTING_BYTES
    graph = stages[0].layout.graph
    drafts = _DRAFT_STATE_BYTES + 4 * len(head_shapes(graph)) + _PROPOSAL_BYTES * bool(graph.passes)
    drafts += shortlist_bytes(graph.spec.draft)
    streams = 4 * (1 + graph.kept_branches) * residual_rows
    per_row = streams + routing + _ROW_STATE_BYTES + speculative * drafts
    if is_wide(width):  # a position, and a bit for each expert, of which `routing` has a byte
        per_row += 4 + -(-routing // 8)
    work = work_bytes(stages, width, staged_bytes, speculative)
    return round_up(work + width * per_row + _SMALL_FIELDS_BYTES, 128)


def budget(
    stages: Sequence[Stage[Any]],
    width: int,
    residual_rows: int,
    available: int,
    speculative: bool = False,
    slot_bytes: int = SLOT_BYTES,
) -> SharedMemory:
    """The deepest ring that fits in `available` bytes. It has no slots if nothing does."""
    staged = input_bytes(staged_columns(stages, width))
    fixed = fixed_bytes(stages, width, staged, residual_rows, speculative)
    slots = max(0, min(MAX_SLOTS, (available - fixed) // slot_bytes))
    return SharedMemory(slots, staged, residual_rows, fixed + slots * slot_bytes)
