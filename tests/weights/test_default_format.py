"""Lossless is the default only where it pays, and the memory planned for a format is what it takes."""

import pytest
from tiny_models import TINY, write_config

from legato.backends.select import BackendChoice, choose_quantization, weight_bytes
from legato.checkpoint.checkpoint import QUANTIZATIONS, open_checkpoint
from legato.plan.layout import WeightLayout
from legato.weights.tiled import TiledWeights

CUDA = BackendChoice("cuda", "cuda:0", "under test")
TORCH = BackendChoice("torch", "cuda:0", "under test")


@pytest.mark.parametrize(
    ("choice", "name", "stored", "requested", "held"),
    [
        (CUDA, "qwen3-wide", "none", None, "lossless"),
        (CUDA, "qwen3-wide", "none", "none", "none"),
        (CUDA, "qwen3-wide", "fp8", None, "fp8"),
        (CUDA, "qwen3", "none", None, "none"),
        (CUDA, "qwen3", "none", "lossless", "lossless"),
        (TORCH, "qwen3-wide", "none", None, "none"),
    ],
)
def test_the_default_changes_no_weight_and_a_request_wins(tmp_path, choice, name, stored, requested, held):
    checkpoint = open_checkpoint(write_config(TINY[name], tmp_path), "dummy").with_quantization(stored)
    assert choose_quantization(choice, checkpoint, requested).quantization == held


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_weights_take_the_bytes_that_were_planned(tiny_model, quantization):
    checkpoint = open_checkpoint(tiny_model("granite-moe")).with_quantization(quantization)
    weights = TiledWeights(checkpoint, WeightLayout(checkpoint.spec), "cpu")
    held = [weights.vectors, *(own.data for own in weights.distinct)]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == weight_bytes(CUDA, checkpoint)
