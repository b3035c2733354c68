"""Gated DeltaNet. Prefill takes a page of positions at a time, and a decode step adds one to the log."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.executor import delta_rule
from legato.executor.chunk import Chunk, Row
from legato.executor.kernels import PREPARED_PAGE_BYTES, THREADS, most_pages
from legato.executor.layer import Layer
from legato.model.graph import RecurrentState
from legato.model.spec import DeltaNetSpec
from legato.ops.kv_cache import PIECE_ELEMENTS
from legato.plan.abi import PAGE_POSITIONS
from legato.plan.layout import padded
from legato.plan.recurrent import LOG_POSITIONS

if TYPE_CHECKING:
    from legato.executor.cuda import CudaExecutor  # noqa: F401 (a base class names it)
    from legato.executor.torch import Executor

_Executor = TypeVar("_Executor", bound="Executor")

_SCANS = 8  # enough blocks of each head to fill a GPU with segments; no sum depends on it


class _Heads(NamedTuple):
    """The state's fields in one slot. Position p has entry `p % length` of the log and of the history."""

    matrix: Tensor
    updates: Tensor
    keys: Tensor
    history: Tensor
    decays: Tensor
    position: Tensor


class _Delta(Layer[DeltaNetSpec, _Executor]):
    def __init__(self, node: Any, executor: _Executor) -> None:
        super().__init__(node, executor)
        assert isinstance(node.state, RecurrentState)
        self.spec, self.state, self.conv_inputs = self.node.op, node.state, self.node.op.conv_taps - 1
        self.conv, self.decay, self.out_norm = (
            executor.weights.vector(node.weights[role].name) for role in ("conv", "decay", "out_norm")
        )


class TorchDelta(_Delta["Executor"], runs=DeltaNetSpec):
    """Each page is computed whole, with zeros for the positions that a segment lacks.

    So every op has one shape, and a position has one place in it, however a prompt is cut at pages.
    """

    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        (projected,), width = inputs, self.spec.value_width
        outputs: Tensor = projected.new_zeros(len(projected), padded(width))
        mix = self._step if len(chunk.tokens) == 1 else self._prefill
        for segment, span in zip(chunk.segments, chunk.spans, strict=True):
            outputs[span, :width] = mix(segment.row, projected[span])
        return outputs

    def _step(self, row: Row, projected: Tensor) -> Tensor:
        heads, matrix, history = self._restore(row)
        if row.anchor in (None, row.position):
            heads.matrix.copy_(matrix)
            heads.position.fill_(row.position)
        raw, gate, beta, log_decay = self._parts(projected)
        query, key, value = (part[:, 0] for part in self._convolved(torch.cat((history, raw), 1)))
        decay, entry = log_decay[:, 0].exp(), row.position % LOG_POSITIONS
        output, update = delta_rule.step(matrix, query, key, value, beta[:, 0], decay)
        heads.updates[:, entry], heads.keys[:, entry], heads.decays[:, entry] = update, key, decay
        heads.history[:, row.position % heads.history.shape[1]] = raw[:, 0]
        return self._finished(output[:, None], query[:, None], gate)

    def _prefill(self, row: Row, projected: Tensor) -> Tensor:
        _, matrix, history = self._restore(row)
        start, stop, snapshots, outputs = row.position, row.position + len(projected), dict(row.snapshots), []
        for page in range(start - start % PAGE_POSITIONS, stop, PAGE_POSITIONS):
            first, end = max(start - page, 0), min(stop - page, PAGE_POSITIONS)
            own = projected[page + first - start : page + end - start]
            raw, gates, betas, log_decays = self._parts(F.pad(own, (0, 0, first, PAGE_POSITIONS - end)))
            for scalars in (betas, log_decays):
                scalars[:, :first] = scalars[:, end:] = 0
            window = torch.cat((raw[:, :first], history, raw[:, first:]), 1)
            queries, keys, values = self._convolved(window)
            mixed, matrix = delta_rule.chunked(matrix, queries, keys, values, betas, log_decays)
            outputs.append(self._finished(mixed, queries, gates)[first:end])
            history = window[:, end : end + self.conv_inputs]
            if page + end in snapshots:
                self._store(snapshots[page + end], page + end, matrix, history)
        self._store(row.slot, stop, matrix, history)
        return torch.cat(outputs)

    def _heads(self, slot: int) -> _Heads:
        return _Heads(**self.executor.recurrent.heads(self.state, slot))

    def _restore(self, row: Row) -> tuple[_Heads, Tensor, Tensor]:
        """The row's slot, and the matrix and the convolution's inputs at its position."""
        heads, position = self._heads(row.slot), row.position
        history = heads.history[:, self._history_entries(heads, position)]
        history[:, : max(0, self.conv_inputs - position)] = 0
        if not position:
            return heads, torch.zeros_like(heads.matrix), history
        matrix, stored = heads.matrix, int(heads.position[0])
        if not 0 <= position - stored <= LOG_POSITIONS:
            raise ValueError(f"a recurrent state at position {stored} cannot go on from {position}")
        for entry in (each % LOG_POSITIONS for each in range(stored, position)):
            logged = heads.decays[:, entry], heads.keys[:, entry].float(), heads.updates[:, entry]
            matrix = delta_rule.advance(matrix, *logged)
        return heads, matrix.contiguous(), history

    def _store(self, slot: int, position: int, matrix: Tensor, history: Tensor) -> None:
        heads = self._heads(slot)
        heads.matrix.copy_(matrix)
        heads.position.fill_(position)
        heads.history[:, self._history_entries(heads, position)] = history

    def _history_entries(self, heads: _Heads, position: int) -> list[int]:
        return [each % heads.history.shape[1] for each in range(position - self.conv_inputs, position)]

    def _parts(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As [head, position, ...]: the convolution's inputs, the gates, the betas and the decays' logs."""
        spec, heads = self.spec, self.spec.value_heads
        widths = spec.conv_width, spec.value_width, heads, heads
        raw, gates, b, a = projected[:, : sum(widths)].split_with_sizes(widths, dim=1)
        a_log, dt_bias = self.decay[: 2 * heads].float().view(2, heads, 1)
        gates = gates.view(-1, heads, spec.value_dim).transpose(0, 1)
        return self._by_head(raw), gates, b.T.float().sigmoid(), -a_log.exp() * F.softplus(a.T + dt_bias)

    def _by_head(self, channels: Tensor) -> Tensor:
        """[rows, all of q, k and v] becomes [value head, rows, its q, k and v]."""
        spec = self.spec
        q, k, v = channels.split_with_sizes((spec.key_width, spec.key_width, spec.value_width), dim=1)
        shared = (part.view(len(v), spec.key_heads, -1).repeat_interleave(spec.group, 1) for part in (q, k))
        return torch.cat((*shared, v.view(len(v), spec.value_heads, -1)), 2).transpose(0, 1)

    def _convolved(self, window: Tensor) -> tuple[Tensor, ...]:
        """The queries, keys and values of the positions after the first `conv_inputs`, rounded to bf16."""
        spec, count = self.spec, window.shape[1] - self.conv_inputs
        taps = self._by_head(self.conv[: spec.conv_width * spec.conv_taps].view(-1, spec.conv_taps).T).float()
        sums = window[:, :count] * taps[:, :1]
        for tap in range(1, spec.conv_taps):
            sums.addcmul_(window[:, tap : tap + count], taps[:, tap, None])
        rounded = F.silu(sums).bfloat16().float()
        return rounded.split_with_sizes((spec.key_dim, spec.key_dim, spec.value_dim), dim=2)

    def _finished(self, mixed: Tensor, queries: Tensor, gates: Tensor) -> Tensor:
        """[position, all heads], normed and gated. Only here are the queries normed."""
        mixed = mixed * (delta_rule.inverse_norm(queries) * self.spec.key_dim**-0.5)
        scales = mixed.square().mean(-1, keepdim=True).add_(self.executor.graph.spec.norm_eps).rsqrt_()
        gated: Tensor = mixed * scales * self.out_norm[: self.spec.value_dim] * F.silu(gates.float())
        return gated.transpose(0, 1).flatten(1).bfloat16()


class CudaDelta(_Delta["CudaExecutor"], runs=DeltaNetSpec, ops="cuda"):
    headers = ("prefill/delta.cuh",)

    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        (projected,), executor, heads = inputs, self.executor, self.spec.value_heads
        rows, words = len(projected), executor.chunk_words
        state = words, executor.recurrent.data, self.state.index
        prepared = projected.new_empty(most_pages(rows), heads, PREPARED_PAGE_BYTES // projected.itemsize)
        grid = heads, len(prepared)
        executor.launch("delta_prepare", grid, projected, self.conv, self.decay, *state, prepared)
        outputs: Tensor = projected.new_empty(rows, self.spec.value_width)
        executor.launch("delta_scan", (heads, _SCANS), projected, prepared, *state, outputs)
        pieces = outputs.numel() // PIECE_ELEMENTS
        executor.launch("delta_gate", -(-pieces // THREADS), projected, self.out_norm, words, outputs, pieces)
        return outputs
