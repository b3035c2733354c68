"""What Python and the kernel must agree on. The CUDA header is generated from this module."""

import ctypes
from enum import IntEnum
from typing import NamedTuple

NONE = -1  # an offset that a task does not use

CONSUMER_WARPS = 8
THREADS = 32 * (CONSUMER_WARPS + 4)  # the producer needs a whole warpgroup to give its registers away

# A matrix is stored in fragments: what one warp loads with 16 bytes a lane. A tile is a run of
# fragments of one block of rows, and fills one slot of the ring.
BLOCK_ROWS = 8
FRAGMENT_COLUMNS = 32
FRAGMENT_BYTES = BLOCK_ROWS * FRAGMENT_COLUMNS * 2
TILE_COLUMNS = 1024
SLOT_BYTES = BLOCK_ROWS * TILE_COLUMNS * 2
GROUP_BLOCKS = 8  # row blocks that share each load of the input, and one barrier

# KV is stored in strips, dealt to warps. Spans of absolute positions are dealt to splits.
STRIP_POSITIONS = 16
PAGE_POSITIONS = 64
SPAN_POSITIONS = 256
MAX_SPLITS = 32  # the merge gives each split a lane

MAX_TAG = 0xFFFF  # an activation's word holds bf16 above and the tag below
VOTE_WORDS = 4

TICK_CYCLES = 1 << 20  # the unit of a wait's deadline
PLACE_BITS = 16  # a stall's place is its step above these bits, and the task's index in its queue below

# What the kernel writes to `tokens_out` in place of a token.
TOKEN_PENDING = -1
TOKEN_NOT_FINITE = -2


class Op(IntEnum):
    """In the order that a step runs them."""

    EMBED = 0
    QKV = 1
    ATTEND = 2
    MERGE = 3
    OUT = 4
    GATE_UP = 5
    DOWN = 6
    LISTEN = 7
    HEAD = 8
    SAMPLE = 9


PROJECTIONS = frozenset({Op.QKV, Op.OUT, Op.GATE_UP, Op.DOWN, Op.HEAD})


class Task(NamedTuple):
    """One record of the table that the kernel executes: a 32-bit integer a field.

    `first` and `count` are row blocks for EMBED and projections, units (split * kv_heads + kv head)
    for ATTEND, and query heads for MERGE. Mailbox offsets count 32-bit words. Tags count from the
    step's base, which is step * tags_per_step.
    """

    op: Op
    layer: int = 0  # the ops after the last layer carry the number of layers
    first: int = 0
    count: int = 0
    source: int = NONE  # the mailbox that it waits for
    source_tag: int = 0
    target: int = NONE  # the mailbox that it writes a part of
    target_tag: int = 0
    weights: int = NONE  # the matrix, in fragments
    columns: int = 0  # the matrix's padded width
    gain: int = NONE  # the norm's gain, in vector elements; ATTEND: the query's, then the key's
    bias: int = NONE
    partials: int = NONE  # where ATTEND writes in place of `target` when several splits are active
    window: int = 0  # 0: the whole past

    def __str__(self) -> str:
        span = f" [{self.first}:{self.first + self.count}]" if self.count else ""
        return f"{self.op.name} of layer {self.layer}{span}"


TASK_WORDS = 16  # padded, so that a record loads as whole 16-byte vectors

ARGUMENTS = (
    ("tasks", "const Task*", "every worker's queue, one after another"),
    ("queue_starts", "const int*", "worker w runs tasks[queue_starts[w]] up to tasks[queue_starts[w + 1]]"),
    ("tiles", "const u8*", "the packed matrices"),
    ("vectors", "const bf16*", "gains and biases"),
    ("rope", "const float*", "[position][cosine, sine][HEAD_DIM / 2]"),
    ("kv", "u8*", "[layer][page][kv head][strip][key, value][position][HEAD_DIM], swizzled"),
    ("mail", "u32*", "the mailboxes, zeroed before each launch"),
    ("stalls", "u32*", "[worker]: 0, or the complement of the earliest place where it gave up"),
    ("pages", "const int*", "the row's page table"),
    ("tokens_in", "const int*", "the input of each of the first `forced` steps"),
    ("stop_tokens", "const int*", "sampling one of these ends the launch"),
    ("logits", "float*", "[step * logits_stride + token]"),
    ("tokens_out", "u32*", "host memory: each step's sampled token"),
    ("stop_flag", "const u32*", "host memory: non-zero asks the kernel to leave"),
    ("trace", "u32*", "TRACE only: [task][warp][start, inputs ready, cycles waiting for tiles, end]"),
    ("trace_clocks", "u64*", "TRACE only: [worker][start, end][nanoseconds, cycles]"),
    ("seed", "u64", "keys the sampling noise"),
    ("jitter_seed", "u32", "JITTER only: keys the injected delays"),
    ("inverse_temperature", "float", "0 is greedy"),
    ("position", "int", "of the first step's input"),
    ("steps", "int", "the most that this launch runs"),
    ("forced", "int", "at least 1; later steps take the token sampled before them"),
    ("stop_token_count", "int", ""),
    ("vocab_limit", "int", "ids from here on are never sampled"),
    ("logits_stride", "int", "0 keeps only the last step"),
    ("pool_pages", "int", "pages in each layer of `kv`"),
    ("patience", "int", "the ticks after which a wait gives up"),
)

_SCALARS = {"u64": ctypes.c_uint64, "u32": ctypes.c_uint32, "int": ctypes.c_int32, "float": ctypes.c_float}


class Arguments(ctypes.Structure):
    """The kernel's one parameter."""

    _fields_ = tuple((name, _SCALARS.get(kind, ctypes.c_void_p)) for name, kind, _ in ARGUMENTS)
