"""The budget of a worker's shared memory: what the ops need, and the rest for the ring."""

from collections.abc import Iterable
from dataclasses import dataclass

from legato.checkpoint.spec import ModelSpec
from legato.plan.abi import (
    BLOCK_ROWS,
    CONSUMER_WARPS,
    GROUP_BLOCKS,
    PROJECTIONS,
    SLOT_BYTES,
    TILE_COLUMNS,
    Op,
    Task,
)
from legato.plan.layout import round_up

MIN_SLOTS = 2
MAX_SLOTS = 16
HEAD_PADDING = 8  # elements after each head in shared memory, which keep heads in different banks
_SMALL_FIELDS_BYTES = 1024  # barriers, flags, softmax statistics; the kernel asserts that they fit


@dataclass(frozen=True)
class SharedMemory:
    slots: int
    scratch_bytes: int  # each warp's own: its columns of a projection's input, or its attention output
    residual_rows: int
    total_bytes: int


def input_bytes(columns: int) -> int:
    """The scratch that one warp needs for its part of a projection's input."""
    return 2 * round_up(columns, TILE_COLUMNS) // CONSUMER_WARPS


def attention_bytes(spec: ModelSpec) -> int:
    """The scratch that one warp needs for its float32 share of a group's attention output."""
    return max(4 * layer.mixer.group * (layer.mixer.head_dim + HEAD_PADDING) for layer in spec.layers)


def fixed_bytes(spec: ModelSpec, scratch_bytes: int, residual_rows: int) -> int:
    """Everything but the ring."""
    sums = 2 * CONSUMER_WARPS * GROUP_BLOCKS * BLOCK_ROWS * 4
    heads = max(2 * (layer.mixer.group + 2) * (layer.mixer.head_dim + HEAD_PADDING) for layer in spec.layers)
    return round_up(
        CONSUMER_WARPS * scratch_bytes + 4 * residual_rows + sums + heads + _SMALL_FIELDS_BYTES, 128
    )


def budget(spec: ModelSpec, tasks: Iterable[Task], available: int) -> SharedMemory:
    """The deepest ring that fits in `available` bytes. It has no slots if nothing does."""
    columns = residual_rows = 0
    for task in tasks:
        if task.op in PROJECTIONS:
            columns = max(columns, task.columns)
        elif task.op is Op.EMBED:
            residual_rows = max(residual_rows, task.count * BLOCK_ROWS)
    scratch = round_up(max(input_bytes(columns), attention_bytes(spec)), 16)
    fixed = fixed_bytes(spec, scratch, residual_rows)
    slots = max(0, min(MAX_SLOTS, (available - fixed) // SLOT_BYTES))
    return SharedMemory(slots, scratch, residual_rows, fixed + slots * SLOT_BYTES)
