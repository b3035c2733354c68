"""Attention: the QK norm and RoPE, the write to the KV cache, and the read of it."""

import math
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from legato.executor.arithmetic import elementwise, lengths, rms_norm
from legato.executor.layer import Chunk, Layer
from legato.executor.rope import rotate, rotation
from legato.executor.sdpa import attend, attend_one, first_seen
from legato.model.spec import AttentionSpec, QueryScaling
from legato.ops.attention_chunk import attend_chunk
from legato.ops.kv_cache import PIECE_ELEMENTS, page_slots
from legato.plan.head_shapes import head_shapes, shapes_by_node

if TYPE_CHECKING:
    from legato.executor.cuda import CudaExecutor
    from legato.executor.torch import Executor

_Executor = TypeVar("_Executor", bound="Executor")


class TorchAttention(Layer[AttentionSpec, _Executor], runs=AttentionSpec):
    """Its input is each token's queries, keys and values. It rotates the queries in place."""

    def __init__(self, node: Any, executor: _Executor) -> None:
        super().__init__(node, executor)
        self.spec, self.state = self.node.op, node.state.index
        self.table = executor.graph.ropes.index(self.spec.rope)
        self.qk_norm, self.sinks = self.vector("qk_norm"), self.vector("sinks")
        self.kv_scales = self.vector("kv_scales")  # [kv head][key, value]

    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        self.write_state(chunk, *inputs)
        outputs = self._attend(chunk, *inputs)
        return (self._gated(chunk, outputs, *inputs) if self.spec.gated else outputs).flatten(1)

    def write_state(self, chunk: Chunk, *inputs: Any) -> None:
        spec, (queries, keys, values) = self.spec, self._heads(inputs[0][: chunk.count])
        rotating = self._normed(torch.cat((queries, keys), dim=1))
        if spec.value_norm:
            values = rms_norm(values, values.new_ones(()), spec.head_dim, self.executor.graph.spec.norm_eps)
        if spec.clip is not None:
            rotating, values = rotating.clamp(-spec.clip, spec.clip), values.clamp(-spec.clip, spec.clip)
        rotated = rotate(rotating, self._rotation(chunk))
        if spec.query_scaling:
            rotated[:, : spec.heads] *= self._query_scales(chunk, spec.query_scaling)
        if self.kv_scales is not None:
            rotated[:, : spec.heads] *= self._scales(0, spec.group)
        queries.copy_(rotated[:, : spec.heads])
        if self.node.writes_state:
            keys = rotated[:, spec.heads :]
            if self.kv_scales is not None:
                keys, values = keys / self._scales(0), values / self._scales(1)
            self.executor.kv.write(self.state, self._slots(chunk)[1], keys, values)

    def _attend(self, chunk: Chunk, qkv: Tensor) -> Tensor:
        outputs = self._attend_as_cached(chunk, qkv)
        return outputs if self.kv_scales is None else (outputs * self._scales(1, self.spec.group)).bfloat16()

    def _scales(self, role: int, repeats: int = 1) -> Tensor:
        """Of the keys or the values: float32 [kv_heads * repeats, 1]."""
        assert self.kv_scales is not None
        return self.kv_scales[role::2, None].float().repeat_interleave(repeats, dim=0)

    def _attend_as_cached(self, chunk: Chunk, qkv: Tensor) -> Tensor:
        spec, queries, outputs = self.spec, self._queries(qkv), []
        for segment, span, slots in zip(chunk.segments, chunk.spans, self._slots(chunk)[0], strict=True):
            keys, values = self.executor.kv.read(self.state, slots[first_seen(segment.start, spec) :])
            if len(qkv) == 1:
                return attend_one(queries, keys, values, spec, self.sinks)
            outputs.append(attend(queries[span], keys, values, spec, segment.start, self.sinks))
        return torch.cat([*outputs, queries[chunk.count :]])

    def _gated(self, chunk: Chunk, outputs: Tensor, qkv: Tensor) -> Tensor:
        return outputs * elementwise(torch.sigmoid, self._queries(qkv, gates=True))

    def _rotation(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        if (key := ("rotation", self.table, self.spec.ahead)) not in chunk.shared:
            table = self.executor.ropes[self.table][self.spec.ahead :]
            rows = torch.cat([table[each.start : each.stop] for each in chunk.segments])
            chunk.shared[key] = rotation(rows, self.spec.rope)
        found: tuple[Tensor, Tensor] = chunk.shared[key]
        return found

    def _query_scales(self, chunk: Chunk, scaling: QueryScaling) -> Tensor:
        if scaling not in chunk.shared:
            positions = (position for each in chunk.segments for position in range(each.start, each.stop))
            scales = [1 + scaling.beta * math.log1p(position // scaling.period) for position in positions]
            chunk.shared[scaling] = torch.tensor(scales, device=self.executor.device)[:, None, None]
        found: Tensor = chunk.shared[scaling]
        return found

    def _slots(self, chunk: Chunk) -> tuple[list[Tensor], Tensor]:
        """In the KV cache: of each segment's positions from 0 on, and of the chunk's tokens."""
        windowed, device = self.spec.window is not None, self.executor.device
        if (key := ("slots", windowed)) not in chunk.shared:
            slots = [page_slots(each.row.pages_of(windowed), each.stop).to(device) for each in chunk.segments]
            written = [own[each.start :] for each, own in zip(chunk.segments, slots, strict=True)]
            chunk.shared[key] = slots, torch.cat(written)
        found: tuple[list[Tensor], Tensor] = chunk.shared[key]
        return found

    def _queries(self, qkv: Tensor, gates: bool = False) -> Tensor:
        """A view: [tokens, heads, head_dim]."""
        spec = self.spec
        return qkv[:, : spec.projected["q"]].view(len(qkv), spec.heads, -1, spec.head_dim)[:, :, int(gates)]

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the queries, keys and values. A node that shares KV has no heads of the last two."""
        spec, widths = self.spec, self.spec.projected
        rest = torch.unflatten(qkv[:, widths["q"] : sum(widths.values())], 1, (-1, spec.head_dim))
        return self._queries(qkv), rest[:, : spec.kv_heads], rest[:, -spec.kv_heads :]

    def _normed(self, heads: Tensor) -> Tensor:
        """Queries and keys after any QK norm. One that spans the heads spans those of all ranks."""
        spec, eps = self.spec, self.executor.graph.spec_of(self.node).norm_eps
        if self.qk_norm is None:
            return heads
        weights = self.executor.weights.gain(self.node.weights["qk_norm"].name).view(-1, spec.head_dim)
        counts = spec.heads, heads.shape[1] - spec.heads
        if not spec.qk_norm_whole:
            weights = torch.cat((weights[0].expand(counts[0], -1), weights[-1].expand(counts[1], -1)))
            return rms_norm(heads, weights, spec.head_dim, eps)
        spans = heads.float().split_with_sizes(counts, dim=1)
        means = torch.stack([lengths(span.flatten(1)[:, None]).square_() / span[0].numel() for span in spans])
        scales = (self.executor.group.sum(means) / self.executor.group.size).add_(eps).rsqrt_()
        normed = torch.cat([span * scale for span, scale in zip(spans, scales, strict=True)], dim=1)
        return normed.mul_(weights).bfloat16()


class CudaAttention(TorchAttention["CudaExecutor"], runs=AttentionSpec, ops="cuda"):
    headers = ("prefill/kv.cuh",)

    def __init__(self, node: Any, executor: "CudaExecutor") -> None:
        super().__init__(node, executor)
        self._shape = head_shapes(executor.graph).index(shapes_by_node(executor.graph)[node.name])
        self._window = min(self.spec.window or 0, executor.max_positions)

    def write_state(self, chunk: Chunk, *inputs: Any) -> None:
        (qkv,), spec, executor, norm = inputs, self.spec, self.executor, self.qk_norm
        if spec.whole_normed_width and executor.group.size > 1:  # the kernel sees one rank's heads
            rotating, norm = qkv[:, : spec.whole_normed_width].unflatten(1, (-1, spec.head_dim)), None
            rotating.copy_(self._normed(rotating))
        rope = executor.ropes[self.table] if spec.rope.pairs else None
        pages = executor.kv.parts[self.state] if self.node.writes_state else None
        arguments = (
            qkv,
            _row_pieces(qkv),
            norm,
            rope,
            executor.chunk_words,
            pages,
            self._window,
            self.kv_scales,
        )
        eps = executor.graph.spec_of(self.node).norm_eps
        executor.launch("rotate_and_store", len(qkv), *arguments, shape=self._shape, eps=eps, early=True)

    def _attend(self, chunk: Chunk, qkv: Tensor) -> Tensor:
        spec, executor = self.spec, self.executor
        kv, words = executor.kv.parts[self.state], executor.chunk_words
        capacity = executor.splitter.capacity * executor.has_splits
        queries = self._queries(qkv if self.kv_scales is None else qkv.view(torch.float16))  # as stored
        return attend_chunk(
            queries, kv, words, spec.scale, self._window, self.sinks, capacity, self.kv_scales
        )

    def _gated(self, chunk: Chunk, outputs: Tensor, qkv: Tensor) -> Tensor:
        self.executor.launch("gate_outputs", len(qkv), outputs, qkv, _row_pieces(qkv), shape=self._shape)
        return outputs


def _row_pieces(qkv: Tensor) -> int:
    return qkv.stride(0) // PIECE_ELEMENTS
