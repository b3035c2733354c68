"""Writes a prompt's KV with matrix products and fused attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.backends.protocol import Row
from legato.checkpoint.spec import ModelSpec
from legato.ops.attention import attend, first_seen
from legato.ops.kv_cache import KvStore, page_slots
from legato.ops.layer import head_gains, project, rms_norm, split_heads, swiglu, turned_heads
from legato.ops.rope import rotate
from legato.plan.layout import padded
from legato.weights.protocol import Weights


@dataclass(frozen=True)
class Chunk:
    """The tokens that cross the layers together."""

    tokens: Tensor
    start: int  # the position of the first
    slots: Tensor  # of every position from 0 to the end of the prompt

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Prefill:
    """Makes no logits: the prompt's last token goes through decode, which does."""

    chunk_positions = 1024  # bounds the activations' memory

    def __init__(self, spec: ModelSpec, weights: Weights, kv: KvStore, rope_table: Tensor) -> None:
        self._spec = spec
        self._weights = weights
        self._kv = kv
        self._rope = rope_table

    @torch.no_grad()
    def __call__(self, row: Row, token_ids: Sequence[int]) -> None:
        stop = row.position + len(token_ids)
        if stop > len(self._rope):
            raise ValueError(f"{stop} positions exceed the {len(self._rope)} of the RoPE table")
        slots = page_slots(row.pages, stop).to(self._rope.device)
        tokens = torch.tensor(token_ids, dtype=torch.int64).to(self._rope.device)
        for done in range(0, len(tokens), self.chunk_positions):
            self._run(Chunk(tokens[done : done + self.chunk_positions], row.position + done, slots))

    def _run(self, chunk: Chunk) -> None:
        stream, update = self._weights.embed(chunk.tokens), None
        for index in range(len(self._spec.layers)):
            at = f"layers.{index}."
            qkv = self._project(self._add_and_norm(stream, update, self._gain(at + "mixer_norm")), at + "qkv")
            self._rotate_and_store(qkv, index, chunk)
            if index == len(self._spec.layers) - 1:
                break  # the rest of the last layer feeds only the head
            update = self._project(_pad(self._attend(qkv, index, chunk).flatten(1)), at + "out")
            normed = self._add_and_norm(stream, update, self._gain(at + "mlp_norm"))
            update = self._project(self._swiglu(self._project(normed, at + "gate_up")), at + "down")

    def _gain(self, name: str) -> Tensor:
        gain = self._weights.vector(name)
        assert gain is not None
        return gain

    def _project(self, inputs: Tensor, name: str) -> Tensor:
        return project(inputs, self._matrix(name), self._weights.vector(name + "_bias"))

    def _matrix(self, name: str) -> Tensor:
        return self._weights.matrix(name)

    def _add_and_norm(self, stream: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        """Add `update` to `stream` in place, and return the norm of the sum."""
        if update is not None:
            stream += update
        return rms_norm(stream, gain, self._spec.hidden, self._spec.norm_eps)

    def _rotate_and_store(self, qkv: Tensor, layer: int, chunk: Chunk) -> None:
        mixer = self._spec.layers[layer].mixer
        normed = heads = turned_heads(qkv, mixer)
        if mixer.qk_norm:
            gains = head_gains(self._gain(f"layers.{layer}.qk_norm"), mixer)
            normed = rms_norm(heads, gains, mixer.head_dim, self._spec.norm_eps)
        heads.copy_(rotate(normed, self._rope[chunk.start : chunk.stop]))
        _, keys, values = split_heads(qkv, mixer)
        self._kv.write(layer, chunk.slots[chunk.start : chunk.stop], keys, values)

    def _attend(self, qkv: Tensor, layer: int, chunk: Chunk) -> Tensor:
        mixer = self._spec.layers[layer].mixer
        queries, keys, values = split_heads(qkv, mixer)
        if chunk.start:
            keys, values = self._read_kv(layer, first_seen(chunk.start, mixer), chunk)
        return attend(queries, keys, values, mixer)

    def _read_kv(self, layer: int, first: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The keys and values from position `first` to the end of the chunk."""
        return self._kv.read(layer, chunk.slots[first : chunk.stop])

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up)


def _pad(inputs: Tensor) -> Tensor:
    padding = padded(inputs.shape[1]) - inputs.shape[1]
    return F.pad(inputs, (0, padding)) if padding else inputs
