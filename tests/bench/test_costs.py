import math

import pytest
import torch
from tiny_models import TINY, write_config

from legato.backends.megakernel.backend import KernelBackend
from legato.bench.costs import held_weights
from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.layout import WeightLayout
from legato.weights.tiled import TiledWeights


class Unbuilt(KernelBackend):
    """Real weights, and no kernel to compile."""

    def __init__(self, folder, name, quantization):
        checkpoint = open_checkpoint(write_config(TINY[name], folder), "dummy").with_quantization(
            quantization
        )
        self.graph = checkpoint.graph
        self.weights = TiledWeights(checkpoint, WeightLayout(checkpoint.graph), "cpu")


def test_the_escape_rate_counts_a_tied_table_once_and_no_matrix_that_stayed_bf16(tmp_path):
    backend = Unbuilt(tmp_path, "llama", "lossless")
    packed, shapes = backend.weights.packed, backend.graph.shapes
    wild = backend.weights.matrix("layers.1.out") * torch.logspace(-30, 0, 32, dtype=torch.bfloat16).repeat(6)
    backend.weights.update({"layers.1.out": wild})

    held = held_weights(backend, "lossless")
    escapes = sum(own.counts.get("escapes", 0) for own in packed.values())
    count = sum(math.prod(shape) for shape in shapes.values() if len(shape) == 2) - 192 * 192
    assert (held.bf16_matrices, held.extended_tiles) == (["layers.1.out"], 0)
    assert held.escape_rate == escapes / count > 0
    assert 0.75 * held.bf16_bytes < held.nbytes < held.bf16_bytes


@pytest.mark.parametrize(
    ("quantization", "left"), [("none", None), ("fp8", ["embedding", "layers.0.router", "layers.1.router"])]
)
def test_other_formats_have_no_escapes(tmp_path, quantization, left):
    held = held_weights(Unbuilt(tmp_path, "olmoe", quantization), quantization)
    assert (held.bf16_matrices, held.escape_rate, held.extended_tiles) == (left, None, None)
