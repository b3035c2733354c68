"""The budget of a worker's shared memory: what the ops need, and the rest for the ring."""

from dataclasses import dataclass

from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.plan.abi import BLOCK_ROWS, CONSUMER_WARPS, GROUP_BLOCKS, SLOT_BYTES, TILE_COLUMNS
from legato.plan.layout import expert_pitch, round_up

MIN_SLOTS = 2
MAX_SLOTS = 16
HEAD_PADDING = 8  # elements after each head in shared memory, which keep heads in different banks
SUMS_PADDING = 8  # the same after each batch row's sums
_SMALL_FIELDS_BYTES = 1024  # barriers, flags, softmax statistics; the kernel asserts that they fit
_ROW_STATE_BYTES = 64
_DRAFT_STATE_BYTES = 64  # for each row
_BUNDLE_QUERIES = 16  # the rows of an mma


@dataclass(frozen=True)
class SharedMemory:
    slots: int
    scratch_bytes: int  # each warp's own: its columns of an input or a gain, or its attention output
    residual_rows: int
    total_bytes: int


def input_bytes(columns: int) -> int:
    """The scratch that one warp needs for its part of a bf16 vector."""
    return 2 * round_up(columns, TILE_COLUMNS) // CONSUMER_WARPS


def attention_bytes(spec: ModelSpec) -> int:
    """The scratch that one warp needs for its float32 share of a group's attention output."""
    return max(4 * layer.mixer.group * (layer.mixer.head_dim + HEAD_PADDING) for layer in spec.layers)


def bundle_rows(spec: ModelSpec) -> int:
    """Their queries fill an mma, and each has a warp to append its KV."""
    return max(1, min(CONSUMER_WARPS, _BUNDLE_QUERIES // spec.layers[0].mixer.group))


def staged_columns(spec: ModelSpec, width: int) -> int:
    """The longest vector in the scratch. Wide inputs go straight to registers, and only gains are staged."""
    longest = spec.hidden
    for layer in spec.layers if width == 1 else ():
        mlp = layer.mlp
        gated = mlp.chosen * expert_pitch(mlp) if isinstance(mlp, ExpertsSpec) else mlp.width
        longest = max(longest, layer.mixer.q_width, gated)
    return longest


def fixed_bytes(
    spec: ModelSpec, width: int, scratch_bytes: int, residual_rows: int, speculative: bool = False
) -> int:
    """Everything but the ring."""
    sides = 2 if width == 1 else 1
    sums = sides * CONSUMER_WARPS * (GROUP_BLOCKS * BLOCK_ROWS + SUMS_PADDING + 1) * 4
    experts = spec.experts
    routing = round_up(experts.count, 32) + 6 * experts.chosen if experts else 64
    per_row = sums + 4 * residual_rows + routing + _ROW_STATE_BYTES + speculative * _DRAFT_STATE_BYTES
    queried, new = (bundle_rows(spec), width) if speculative else (1, 1)
    mixers = (layer.mixer for layer in spec.layers)
    heads = max(2 * (queried * mixer.group + 2 * new) * (mixer.head_dim + HEAD_PADDING) for mixer in mixers)
    return round_up(CONSUMER_WARPS * scratch_bytes + width * per_row + heads + _SMALL_FIELDS_BYTES, 128)


def budget(
    spec: ModelSpec, width: int, residual_rows: int, available: int, speculative: bool = False
) -> SharedMemory:
    """The deepest ring that fits in `available` bytes. It has no slots if nothing does."""
    scratch = round_up(max(input_bytes(staged_columns(spec, width)), attention_bytes(spec)), 16)
    fixed = fixed_bytes(spec, width, scratch, residual_rows, speculative)
    slots = max(0, min(MAX_SLOTS, (available - fixed) // SLOT_BYTES))
    return SharedMemory(slots, scratch, residual_rows, fixed + slots * SLOT_BYTES)
