"""The bytes that a decode step cannot avoid reading. A format's headers count, and padding does not."""

import math
import statistics
from collections.abc import Iterable

from legato.backends.kernel_backend import KernelBackend
from legato.backends.protocol import Backend
from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.plan.abi import BLOCK_ROWS
from legato.weights.packed import Packed

_BF16_BYTES = 2


def packed_matrices(backend: Backend) -> list[Packed]:
    """The torch backend packs none."""
    return backend.weights.distinct if isinstance(backend, KernelBackend) else []


def tensor_bytes(spec: ModelSpec, packed: Iterable[Packed] = ()) -> dict[str, float]:
    """Of each of the model's tensors, in bf16 unless it is part of a `packed` matrix."""
    bytes_a_weight = {
        name: own.format.block_bytes(own.matrix.columns) / (BLOCK_ROWS * own.matrix.columns)
        for own in packed
        for name in own.matrix.parts
    }
    shapes = spec.tensor_shapes()
    return {name: bytes_a_weight.get(name, _BF16_BYTES) * math.prod(shape) for name, shape in shapes.items()}


def stored_weight_bytes(spec: ModelSpec) -> int:
    """In bf16."""
    return round(sum(tensor_bytes(spec).values()))


def step_weight_bytes(
    spec: ModelSpec, experts_used: float | None = None, packed: Iterable[Packed] = ()
) -> int:
    """An embedding table counts only if it is the head too, and an expert only if it is used.

    By default a layer uses as many experts as one token chooses. A rank that holds some reads its even share.
    """
    sizes = tensor_bytes(spec, packed)
    unread = 0.0 if spec.tied_head else sizes["embedding"]
    for index, mlp in enumerate(layer.mlp for layer in spec.layers):
        if isinstance(mlp, ExpertsSpec):
            expert = sum(sizes[f"layers.{index}.experts.0.{role}"] for role in ("gate", "up", "down"))
            unread += (mlp.held - (experts_used or mlp.chosen) / mlp.holders) * expert
    return round(sum(sizes.values()) - unread)


def step_kv_bytes(spec: ModelSpec, positions: range) -> int:
    """The keys and values that a step attends to, as the mean over steps whose inputs are at `positions`."""

    def at(position: int) -> int:
        mixers = (layer.mixer for layer in spec.layers)
        return sum(2 * mixer.kv_width * min(position + 1, mixer.window or position + 1) for mixer in mixers)

    return round(_BF16_BYTES * statistics.fmean(map(at, positions)))
