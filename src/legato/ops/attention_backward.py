"""Launches the kernels in kernels/attention/backward. Their callers have checked the arguments."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from legato.jit.launch import cached_kernel, sm_count
from legato.jit.tensor_map import ALIGNMENT, SLAB_COLUMNS, TensorMap, tensor_map
from legato.ops.attention_backward_variant import BackwardVariant, Pass, RowsBuild, best_passes
from legato.ops.attention_kernel import Packing, Window, log2_scale, mappable

# Of what streams past the tiles, with dQ's sums. The more heads a section has, the further one tile of a head
# trails the one before it, and the less it waits for its turn at dQ. But L2 must keep what lies between them.
_SECTION_BYTES = 16 << 20
_TILES_PER_SM = 3  # enough to level the end of a causal launch


class Attended(NamedTuple):
    """A forward pass, and its results."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    packing: Packing | None
    scale: float
    window: Window
    outputs: Tensor
    lse: Tensor


class Side(ctypes.Structure):
    """`Side` in problem.cuh."""

    _fields_ = (("starts", ctypes.c_void_p), ("rows", ctypes.c_int), ("heads", ctypes.c_int))


class Problem(ctypes.Structure):
    """`Problem` in problem.cuh."""

    _fields_ = (
        *((name, Side) for name in ("queries", "keys")),
        *((name, ctypes.c_void_p) for name in ("query_grads", "key_grads", "value_grads")),
        *((name, ctypes.c_void_p) for name in ("statistics", "query_sums", "turns", "claims")),
        ("key_rows", ctypes.c_int64 * 4),
        *((name, ctypes.c_int) for name in ("sequences", "group", "splits", "left", "right")),
        *((name, ctypes.c_int) for name in ("section_rows", "is_ordered", "sums_to_zero")),
        *((name, ctypes.c_float) for name in ("scale", "log2_scale")),
    )


def gradients(
    attended: Attended,
    output_grads: Tensor,
    lse_grads: Tensor | None = None,
    ordered: bool = True,
    passes: Sequence[BackwardVariant] | None = None,
) -> list[Tensor]:
    """Those of `q`, `k` and `v`, and of the sinks if there are any."""
    q, k, v, sinks, packing, scale, window, outputs, lse = attended
    q, k, v, outputs, output_grads = map(mappable, (q, k, v, outputs, output_grads))
    lse, lse_grads = lse.contiguous(), None if lse_grads is None else lse_grads.contiguous()
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    passes = passes or best_passes(head_dim)
    rows, in_one_pass = RowsBuild(head_dim, folder=passes[0].folder), passes[0].sums is Pass.ALL
    sequences = len(packing.query_starts) - 1 if packing else batch
    # Under a causal mask, the mean tile passes only half of the rows.
    section_rows = _SECTION_BYTES * (2 if window.right >= 0 else 1) // (head_dim * (8 if in_one_pass else 4))
    splits = _splits(attended, sequences, passes[0].tile_rows, section_rows)

    dq, dk, dv = q.new_empty(q.shape), *(k.new_empty((batch, keys, kv_heads, splits, head_dim)) for _ in "kv")
    blocks = queries // rows.block_rows + sequences + 1 if packing else batch * -(-queries // rows.block_rows)
    places = blocks * heads
    statistics = lse.new_empty((blocks, heads, 2, rows.block_rows))
    query_sums = lse.new_empty((places * in_one_pass, rows.block_rows, head_dim))
    counters = torch.empty(places + 2, dtype=torch.int32, device=q.device)

    query_starts, key_starts = (each.data_ptr() for each in packing) if packing else (None, None)
    problem = Problem(
        Side(query_starts, queries, heads),
        Side(key_starts, keys, kv_heads * splits),
        *(x.data_ptr() for x in (dq, dk, dv, statistics, query_sums, counters, counters[places:])),
        key_rows=_strided(k),
        sequences=sequences,
        group=heads // (kv_heads * splits),
        splits=splits,
        section_rows=section_rows,
        is_ordered=ordered,
        sums_to_zero=sinks is None and lse_grads is None,
        scale=scale,
        log2_scale=log2_scale(scale),
    )
    problem.left, problem.right = window.bounded()
    with torch.cuda.device(q.get_device()):
        before = _strided(outputs), _strided(output_grads), lse, lse_grads
        cached_kernel(rows, "prepare", q.device).launch(places, rows.threads, problem, *before)
        for variant in passes:
            _launch(variant, problem, (q, output_grads), (k, v))
        if in_one_pass:
            cached_kernel(rows, "finish", q.device).launch(places, rows.threads, problem)
    grads = [dq, *(x.sum(3) if splits > 1 else x.view(k.shape) for x in (dk, dv))]
    return grads if sinks is None else [*grads, _sink_grads(sinks, statistics)]


def _splits(attended: Attended, sequences: int, tile_rows: int, section_rows: int) -> int:
    """The tiles among which a KV head's query heads are shared out.

    One is cheapest, unless that makes too few tiles to fill the GPU, or streams too much past each for L2.
    """
    (batch, queries, heads, _), (_, keys, kv_heads, _) = attended.q.shape, attended.k.shape
    group, tiles = heads // kv_heads, batch * kv_heads * -(-keys // tile_rows)
    streamed = min(batch * queries // max(sequences, 1), sum(attended.window.bounded()) + tile_rows)
    fewest = max(_TILES_PER_SM * sm_count(attended.q.device) / tiles, streamed * group / section_rows)
    return next((splits for splits in range(math.ceil(fewest), group) if group % splits == 0), group)


def _launch(
    variant: BackwardVariant, problem: Problem, queries: Sequence[Tensor], keys: Sequence[Tensor]
) -> None:
    own, streamed = (queries, keys) if variant.sums is Pass.QUERIES else (keys, queries)
    maps = [tensor_map(x, (1, variant.tile_rows, 1, SLAB_COLUMNS)) for x in own]
    maps += [tensor_map(x, (1, variant.block_rows, 1, SLAB_COLUMNS)) for x in streamed]
    kernel = cached_kernel(variant, "attention_backward", own[0].device)
    kernel.launch(kernel.sms, variant.threads, (TensorMap * len(maps))(*maps), problem)


def _strided(heads: Tensor) -> ctypes.Array[ctypes.c_int64]:
    """`Strided` in problem.cuh."""
    strides = (stride * heads.itemsize // ALIGNMENT for stride in heads.stride()[:3])
    return (ctypes.c_int64 * 4)(heads.data_ptr(), *strides)


def _sink_grads(sinks: Tensor, statistics: Tensor) -> Tensor:
    """A sink is a key with no value, so its dS is its weight times minus delta."""
    lse, delta = statistics.unbind(2)
    return -(torch.exp2(sinks[:, None] * math.log2(math.e) - lse) * delta).sum((0, 2))
