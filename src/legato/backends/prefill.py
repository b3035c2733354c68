"""Writes a prompt's KV with matrix products and fused attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.backends.protocol import Pick, Row
from legato.backends.ranks.group import Group
from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.ops.experts import RouteObserver, Routing, held_by, mix_experts, route, router_logits
from legato.ops.kv_cache import KvStore, covering_pages, page_slots
from legato.ops.layer import (
    clipped,
    head_gains,
    project,
    project_in_float32,
    qk_normed,
    rms_norm,
    split_heads,
    swiglu,
    turned_heads,
    whole_normed,
)
from legato.ops.logprobs import score_tokens
from legato.ops.rope import rotate
from legato.ops.sdpa import attend, first_seen
from legato.plan.layout import padded
from legato.weights.base import Weights


@dataclass(frozen=True)
class Chunk:
    """The tokens that cross the layers together."""

    tokens: Tensor  # those after the first `count` only pad it, and leave no KV
    count: int
    start: int  # the position of the first
    pages: Sequence[int]

    @property
    def stop(self) -> int:
        return self.start + self.count

    @cached_property
    def slots(self) -> Tensor:
        """Of every position from 0 to `stop`."""
        return page_slots(self.pages, self.stop).to(self.tokens.device)


class Prefill:
    """Makes no logits unless asked to score: the prompt's last token goes through decode, which does.

    `route_observer` hears of the experts that are chosen. Only scoring reaches those of the last layer.
    """

    chunk_positions = 1024  # bounds the activations' memory
    scored_logits = 1 << 24  # the most that exist at a time

    def __init__(
        self, spec: ModelSpec, weights: Weights, kv: KvStore, rope_table: Tensor, group: Group | None = None
    ) -> None:
        self._group = group or Group()
        self.route_observer: RouteObserver | None = None
        self._spec = spec
        self._weights = weights
        self._kv = kv
        self._rope = rope_table

    @torch.no_grad()
    def __call__(self, row: Row, token_ids: Sequence[int]) -> None:
        for chunk in self._chunks(row, token_ids):
            self._write_kv(chunk)

    @torch.no_grad()
    def scored(
        self, row: Row, token_ids: Sequence[int], next_token_ids: Sequence[int], ranks: int, vocab_limit: int
    ) -> list[Pick]:
        """See `Backend.prefill_scored`."""
        if len(next_token_ids) != len(token_ids):
            raise ValueError(f"{len(token_ids)} inputs need as many next tokens, not {len(next_token_ids)}")
        spec, picks = self._spec, list[Pick]()
        for chunk in self._chunks(row, token_ids):
            stream, qkv = self._until_last_attention(chunk)
            update = self._finish_layer(stream, qkv, len(spec.layers) - 1, chunk)
            normed = self._add_and_norm(stream, update, self._gain("final_norm"))[: chunk.count]
            for inputs in torch.split(normed, max(1, self.scored_logits // spec.vocab)):
                logits = self._group.join(self._head(inputs))[:, : min(vocab_limit, spec.vocab)]
                logits = logits.mul_(spec.logit_scale)
                following = next_token_ids[len(picks) : len(picks) + len(inputs)]
                picks += score_tokens(logits, following, ranks, row.position + len(picks))
        return picks

    def warm_up(self) -> None:
        """Do now whatever a prefill would otherwise do on first use, which here is nothing. Writes no KV."""

    def forget_addresses(self) -> None:
        """A matrix has moved."""

    def _chunks(self, row: Row, token_ids: Sequence[int]) -> Iterator[Chunk]:
        stop = row.position + len(token_ids)
        if stop > len(self._rope):
            raise ValueError(f"{stop} positions exceed the {len(self._rope)} of the RoPE table")
        pages = covering_pages(row.pages, stop)
        for done in range(0, len(token_ids), self.chunk_positions):
            yield self._stage(token_ids[done : done + self.chunk_positions], row.position + done, pages)

    def _stage(self, token_ids: Sequence[int], start: int, pages: Sequence[int]) -> Chunk:
        """Move a chunk to the device."""
        return Chunk(torch.tensor(token_ids).to(self._rope.device), len(token_ids), start, pages)

    def _write_kv(self, chunk: Chunk) -> None:
        self._until_last_attention(chunk)  # the rest of the last layer feeds only the head

    def _until_last_attention(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The residual stream as it enters the last layer, and that layer's queries, keys and values."""
        stream = self._embed_on_every_rank(chunk.tokens)
        if self._spec.embedding_scale != 1:
            stream *= self._spec.embedding_scale
        qkv = self._start_layer(stream, None, 0, chunk)
        for layer in range(1, len(self._spec.layers)):
            qkv = self._start_layer(stream, self._finish_layer(stream, qkv, layer - 1, chunk), layer, chunk)
        return stream, qkv

    def _start_layer(self, stream: Tensor, update: Tensor | None, layer: int, chunk: Chunk) -> Tensor:
        at = f"layers.{layer}."
        qkv = self._project(self._add_and_norm(stream, update, self._gain(at + "mixer_norm")), at + "qkv")
        mixer, gains = self._spec.layers[layer].mixer, self._weights.vector(at + "qk_norm")
        if gains is not None and mixer.qk_norm_whole and self._group.size > 1:
            heads = turned_heads(qkv, mixer)
            heads.copy_(whole_normed(heads, gains, mixer, self._spec.norm_eps, self._group.gather))
            gains = None
        self._rotate_and_store(qkv, gains, layer, chunk)
        return qkv

    def _finish_layer(self, stream: Tensor, qkv: Tensor, layer: int, chunk: Chunk) -> Tensor:
        """Returns the MLP's output, which the next norm adds to the stream."""
        at, mlp = f"layers.{layer}.", self._spec.layers[layer].mlp
        update = self._project(_pad(self._attend(qkv, layer, chunk).flatten(1)), at + "out")
        normed = self._add_and_norm(stream, self._group.sum(update), self._gain(at + "mlp_norm"))
        if not isinstance(mlp, ExpertsSpec):
            return self._group.sum(self._project(self._activate(normed, at + "gate_up"), at + "down"))
        routing = self._route(self._router_logits(normed, self._matrix(at + "router")), mlp)
        if self.route_observer:
            self.route_observer(layer, chunk.start, routing.experts[: chunk.count])
        return self._group.sum(self._mix_experts(normed, held_by(self._group.rank, routing, mlp), at, mlp))

    def _gain(self, name: str) -> Tensor:
        gain = self._weights.vector(name)
        assert gain is not None
        return gain

    def _embed_on_every_rank(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._embed(tokens)
        own = tokens - self._group.rank * self._spec.vocab_share
        held = own.clamp(0, self._spec.vocab_share - 1)
        return self._group.sum(self._embed(held).where((own == held)[:, None], 0))

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._weights.embed(tokens)

    def _project(self, inputs: Tensor, name: str) -> Tensor:
        return project(inputs, self._matrix(name), self._weights.vector(name + "_bias"))

    def _activate(self, inputs: Tensor, name: str) -> Tensor:
        return self._swiglu(self._project(inputs, name))

    def _matrix(self, name: str) -> Tensor:
        return self._weights.matrix(name)

    def _head(self, inputs: Tensor) -> Tensor:
        return project_in_float32(inputs, self._matrix("head"))

    def _add_and_norm(self, stream: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        """Add `update` to `stream` in place, and return the norm of the sum."""
        if update is not None:
            stream.add_(update, alpha=self._spec.residual_scale)
        return rms_norm(stream, gain, self._spec.hidden, self._spec.norm_eps)

    def _rotate_and_store(self, qkv: Tensor, gains: Tensor | None, layer: int, chunk: Chunk) -> None:
        mixer = self._spec.layers[layer].mixer
        heads, (_, keys, values) = turned_heads(qkv, mixer), split_heads(qkv, mixer)
        normed = qk_normed(heads, head_gains(gains, mixer), mixer, self._spec.norm_eps)
        heads.copy_(rotate(clipped(normed, mixer), self._rope[chunk.start : chunk.stop]))
        values.copy_(clipped(values, mixer))
        self._kv.write(layer, chunk.slots[chunk.start :], keys, values)

    def _attend(self, qkv: Tensor, layer: int, chunk: Chunk) -> Tensor:
        mixer = self._spec.layers[layer].mixer
        queries, keys, values = split_heads(qkv, mixer)
        if chunk.start:
            keys, values = self._read_kv(layer, first_seen(chunk.start, mixer), chunk)
        return attend(queries, keys, values, mixer)

    def _read_kv(self, layer: int, first: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The keys and values from position `first` to the end of the chunk."""
        return self._kv.read(layer, chunk.slots[first:])

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up)

    def _router_logits(self, inputs: Tensor, router: Tensor) -> Tensor:
        return router_logits(inputs, router)

    def _route(self, logits: Tensor, experts: ExpertsSpec) -> Routing:
        return route(logits, experts)

    def _mix_experts(self, inputs: Tensor, routing: Routing, at: str, experts: ExpertsSpec) -> Tensor:
        gate_up, down = (self._matrix(at + name) for name in ("expert_gate_up", "expert_down"))
        by_expert = (matrix.view(experts.held, -1, matrix.shape[1]) for matrix in (gate_up, down))
        return mix_experts(inputs, routing, *by_expert)


def _pad(inputs: Tensor) -> Tensor:
    padding = padded(inputs.shape[1]) - inputs.shape[1]
    return F.pad(inputs, (0, padding)) if padding else inputs
