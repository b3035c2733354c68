"""What Python and the kernel must agree on. The CUDA header is generated from this module."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from legato.model.spec import MAX_RANKS

NONE = -1  # an offset that a task does not use

CONSUMER_WARPS = 8
THREADS = 32 * (CONSUMER_WARPS + 4)  # the producer needs a whole warpgroup to give its registers away

# A matrix is stored in fragments, of which a warp's lane takes 8 weights. A tile is a run of fragments of
# one block of rows, after a header unless it is bf16. A slot of the ring holds one tile, or two of FP8.
# It holds four of four bits, for which it is longer than SLOT_BYTES: see `Machine.slot_bytes`.
BLOCK_ROWS = 8
FRAGMENT_COLUMNS = 32
TILE_COLUMNS = 1024
HEADER_BYTES = 64
SLOT_BYTES = 2 * (HEADER_BYTES + BLOCK_ROWS * TILE_COLUMNS)
CODEC_BITS = 3
GROUP_BLOCKS = 8  # row blocks that share each load of the input, and one barrier
# The same in a wide build. It is even. Each takes 16 registers and 2 KB of sums for every 8 rows.
WIDE_GROUP_BLOCKS = 6
NORM_TAIL = 64  # elements after each row that NORM sends, which begin with its squares
SUMS_PADDING = 8  # elements after each batch row's sums in shared memory, which keep rows in different banks

# KV is stored in strips, which warps take in turn. Splits take spans of absolute positions in turn.
HEAD_DIMS = (64, 128, 256, 512)
MAX_SLICE_DIM = 128  # what one warp takes of a head
STRIP_POSITIONS = 16
PAGE_POSITIONS = 64
SPAN_POSITIONS = 256  # up to heads of MAX_SLICE_DIM
MAX_SPLITS = 32  # the merge gives each split a lane

WIDTHS = (1, 8, 16, 64)  # the compiled batch widths
MAX_ROWS = WIDTHS[-1]
NARROW_ROWS = 16  # a build of more is wide: its time follows the rows that are live
MAX_DEPTH = 16  # the most rows of a pass that one sequence has: its input and its drafts

SPECULATED_TOKENS = 256  # the most that a speculative launch gives a sequence
MAX_LOOKUP = 127  # the longest match that a lookup seeks

MAX_TAG = 0xFFFF  # at width 1 an activation's word holds bf16 above and the tag below
MESSAGE_WORDS = 8  # what one worker says about one row in one round of SAMPLE

MAX_LOGPROBS = 20
MAX_LOGPROB_TOKEN_IDS = 128
# Pairs, each ending with a logprob: the sampled token's rank, each top token's id, each named token's rank.
LOGPROB_WORDS = 2 * (1 + MAX_LOGPROBS + MAX_LOGPROB_TOKEN_IDS)

# A word of `masks` has its step's number, from 1, above these bits, and its top bit set once the host has
# abandoned the launch. Below lie the bits of 16 tokens, or one more than a fast-forward token.
MASK_TAG_SHIFT = 22
MASK_WORD_TOKENS = 16
MASKED_STEPS = 256  # the longest launch with a mask
FAST_FORWARD_WORDS = 128 * MAX_DEPTH  # they come first in a row: copies, which workers take in turn

# The first word of a token's adjustment counts how often it was generated, below these flags.
IN_PROMPT = 1 << 30
IS_STOP_TOKEN = 1 << 29

TICK_CYCLES = 1 << 20  # the unit of a wait's deadline
PLACE_BITS = 16  # a stall's place is its step above these bits, and the task's index in its queue below

# What the kernel writes to `tokens_out` in place of a token.
TOKEN_PENDING = -1
TOKEN_NOT_FINITE = -2
TOKEN_NONE_ALLOWED = -3
TOKEN_REJECTED = -4  # the row's input was a wrong draft, or followed one
TOKEN_UNUSED = -5  # the row had no draft


def is_wide(width: int) -> bool:
    return width > NARROW_ROWS


def group_blocks(width: int) -> int:
    return WIDE_GROUP_BLOCKS if is_wide(width) else GROUP_BLOCKS


class Task(NamedTuple):
    """One record of the table that the kernel executes: a 32-bit integer a field.

    Mailbox offsets count 32-bit words. Tags count from the step's base, step * tags_per_step.
    Above width 1, the inputs of GEMVs are plain bf16 under a counter, in place of tagged words.
    """

    kind: int  # what is computed: an index in `Program.ops`
    stage: int  # its place in the step: an index in `Program.stages`
    first: int = 0  # these two are its part of the stage's items
    count: int = 0  # type: ignore[assignment]  # hides tuple.count
    epilogue: int = 0
    source: int = NONE  # the mailbox that it waits for
    source_tag: int = 0
    target: int = NONE  # the mailbox that it writes a part of
    target_tag: int = 0
    weights: int = NONE  # the index of the matrix
    columns: int = 0  # of the matrix, padded; ATTEND: where any scales of its KV are, as for `norm_weight`
    norm_weight: int = NONE  # in vector elements; ATTEND: the query's, then the key's
    bias: int = NONE  # ATTEND: the sinks
    partials: int = NONE  # where ATTEND writes in place of `target` when several splits are active
    window: int = 0  # 0: the whole past. Its complement (~) if the later rows of a draft's block are seen too
    state: int = (
        0  # ATTEND: its first block of `kv`; ROUTE: its part of `routes`; JOIN: a column; SAMPLE: a pass
    )
    rope: int = 0  # the floats that a position has in the tables before its own; NONE: no RoPE
    shape: int = 0  # ATTEND, MERGE: the index of its heads' shape among the build's
    other_source: int = NONE  # a second mailbox that it waits for, of tagged words
    other_tag: int = 0
    other_norm_weight: int = NONE  # the norm of what it reads there
    pitch: int = 0  # values from one batch row of `target` to the next
    counter: int = NONE  # `source` is ready when this word reaches (step + 1) * arrivals
    arrivals: int = 0
    signal: int = NONE  # the counter that it adds 1 to when it is done
    # A mailbox in each sender's section of the inboxes. An all-reduce and ATTEND wait for every rank's, under
    # `source_tag`; EMBED and GEMVs post to every rank, under `target_tag`; SAMPLE does both.
    exchange: int = NONE
    # A Program leaves these to whoever launches it, and knows where `weights` lies and in which codec.
    tiles_low: int = 0
    tiles_high: int = 0
    codec: int = 0  # its index in the build's codecs, and above CODEC_BITS the codec's `bound`


TASK_WORDS = len(Task._fields)

# Each field is a name, a CUDA type and a meaning.
ROW_ARGUMENTS = (
    ("seed", "u64", "keys the sampling noise"),
    ("position", "int", "of the first step's input"),
    ("pages", "int", "where the page table starts in `inputs`"),
    ("window_pages", "int", "the same for layers with a window"),
    ("slot", "int", "its part of `recurrent`"),
    ("anchor", "int", "NONE, or the only position at which its recurrent matrices are stored"),
    ("stop_tokens", "int", "where they start in `inputs`; sampling one ends the launch"),
    ("stop_token_count", "int", ""),
    ("text", "int", "for a lookup: where the sequence's tokens start in `inputs`"),
    ("text_length", "int", "the last is the first step's input"),
    ("vocab_limit", "int", "ids from here on are never sampled"),
    ("inverse_temperature", "float", "0 is greedy"),
    ("filtered", "int", "whether top_k, top_p and log_min_p apply"),
    ("top_k", "int", "0 keeps all"),
    ("top_p", "float", ""),
    ("log_min_p", "float", ""),
    ("adjusted", "int", "whether this row's `adjustments`, and the five fields below, apply"),
    ("repetition_penalty", "float", ""),
    ("inverse_repetition_penalty", "float", ""),
    ("presence_penalty", "float", ""),
    ("frequency_penalty", "float", ""),
    ("min_position", "int", "inputs before it are never followed by a stop token"),
    ("masked", "int", "whether this row's `masks` applies, in every step"),
    ("logprobs", "int", "how many top logprobs to report; NONE reports nothing"),
    ("processed_logprobs", "int", "whether they are of what was sampled from; it needs `filtered`"),
    ("named_tokens", "int", "where the ids start in `inputs` whose logprobs are reported with those"),
    ("named_token_count", "int", ""),
)

ARGUMENTS = (
    ("tasks", "const Task*", "every worker's queue, one after another"),
    ("queue_starts", "const int*", "worker w runs tasks[queue_starts[w]] up to tasks[queue_starts[w + 1]]"),
    ("vectors", "const bf16*", "norm weights and biases"),
    ("rope", "const float*", "[table][position][cosine, sine][ROPE_PAIRS]"),
    ("kv", "u8*", "[state][page][kv head][strip][key, value][position][HEAD_DIM], swizzled"),
    ("recurrent", "u8*", "null, or [slot][state][head], each as plan/recurrent.py lays it out"),
    ("mail", "u32*", "the mailboxes and counters, zeroed before each launch"),
    ("inbox", "u32*", "[sender][INBOX_WORDS]: the mailboxes that all ranks write, zeroed a launch ahead"),
    ("stalls", "u32*", "[worker]: 0, or the complement of the earliest place where it gave up"),
    ("inputs", "const int*", "[forced step][row]: the input tokens; then pages, lists of ids and texts"),
    ("logits", "float*", "[step * logits_stride + row * VOCAB_SHARD + token of this rank]"),
    ("candidates", "u32*", "[row][padded token][scaled logit, score], as ordered bits; for filtered rows"),
    ("adjustments", "u32*", "[row][padded token][count and flags, bias as float32]"),
    ("added_text", "int*", "for a lookup: [worker][sequence][SPECULATED_TOKENS], a copy for each worker"),
    ("routes", "int*", "null, or [step][layer][row][top_k]: the experts, in ascending order"),
    ("masks", "const u32*", "host memory: [row][fast-forward words, then mask words]"),
    (
        "drafts_out",
        "u32*",
        "host memory: [step][row]: a masked row's input, or TOKEN_UNUSED; SPECULATIVE only",
    ),
    ("tokens_out", "u32*", "host memory: [step][row]"),
    ("logprobs_out", "u32*", "host memory: [step][row][LOGPROB_WORDS]"),
    (
        "stop_flag",
        "const u32*",
        "host memory: non-zero asks the kernel to leave; the next word, that a rank is lost",
    ),
    (
        "trace",
        "u32*",
        "TRACE only: [task][warp][start ns, inputs ready ns, cycles waiting for tiles, end ns]",
    ),
    ("trace_clocks", "u64*", "TRACE only: [worker][start, end][nanoseconds, cycles]"),
    ("nanoseconds", "u64", "0, or the launch ends with the first step whose layers end later than this"),
    ("jitter_seed", "u32", "JITTER only: keys the injected delays"),
    ("rank", "int", ""),
    ("row_count", "int", "at most the width"),
    ("steps", "int", "the most that this launch runs, and the most tokens that a sequence gets"),
    ("depth", "int", "SPECULATIVE only: the consecutive rows of each sequence, all with its RowArguments"),
    ("lookup_shortest", "int", ""),
    ("lookup_longest", "int", "0: the first step's drafts are in `inputs`, with NONE for an unused row"),
    ("forced", "int", "at least 1; later steps take the tokens sampled before them"),
    ("logits_stride", "int", "0 keeps only the last step"),
    ("pool_pages", "int", "the pages of each state in `kv`"),
    ("window_pool_pages", "int", "the same for states with a window"),
    ("rope_positions", "int", "in each table"),
    ("patience", "int", "the ticks after which a wait gives up"),
    (
        "mask_patience",
        "int",
        "those after which a mask is late, and the launch ends without that row's token",
    ),
)

# For a model with a trained draft. They come last, so that no other build's code depends on them.
DRAFT_ARGUMENTS = (
    ("queue_ends", "const int*", "SPECULATIVE only: where each queue ends, after `draft_passes` passes"),
    ("draft_tokens", "const int*", "null, or the model's id of each of the draft's tokens"),
    ("draft_clusters", "const int*", "null, or the cluster of each token"),
    ("draft_logits", "float*", "[step * draft_logits_stride + the row that it is for * DRAFT_VOCAB + token]"),
    ("draft_logits_stride", "int", "0 keeps only the last step"),
    ("draft_passes", "int", "those of the draft that follow each step but the last"),
)

_SCALARS = {"u64": ctypes.c_uint64, "u32": ctypes.c_uint32, "int": ctypes.c_int32, "float": ctypes.c_float}


def _c_fields(fields: Sequence[tuple[str, str, str]]) -> list[tuple[str, Any]]:
    return [(name, _SCALARS.get(kind, ctypes.c_void_p)) for name, kind, _ in fields]


class RowArguments(ctypes.Structure):
    _fields_ = _c_fields(ROW_ARGUMENTS)


def _argument_fields(rows: int) -> tuple[tuple[str, Any], ...]:
    return (
        *_c_fields(ARGUMENTS),
        ("rows", RowArguments * rows),
        ("outboxes", ctypes.c_void_p * MAX_RANKS),
        *_c_fields(DRAFT_ARGUMENTS),
    )


class Arguments(ctypes.Structure):
    """One rank's. The kernel's one parameter holds those of each rank in the launch.

    `outboxes` has the address of this rank's section in each rank's inbox, its own included.
    """

    _fields_ = _argument_fields(MAX_ROWS)


def argument_rows(width: int) -> int:
    """Those that a build's own `Arguments` have room for. Every launch pays for their bytes."""
    return max(width, NARROW_ROWS)


@cache
def build_arguments(width: int) -> type[ctypes.Structure]:
    return type("Arguments", (ctypes.Structure,), {"_fields_": _argument_fields(argument_rows(width))})


def launch_parameter(ranks: Sequence[Arguments], width: int) -> "ctypes.Array[ctypes.Structure]":
    """A copy of them, as the `Launch` of a build of that width."""
    rows_end = Arguments.rows.offset + argument_rows(width) * ctypes.sizeof(RowArguments)
    parts = (own[:rows_end] + own[Arguments.outboxes.offset :] for own in map(bytes, ranks))
    return (build_arguments(width) * len(ranks)).from_buffer_copy(b"".join(parts))
