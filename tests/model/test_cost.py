from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from mixed_layers import ATTENTION, EXPERTS, MLP, spec_of

from legato.backends.megakernel.backend import KernelBackend
from legato.bench.traffic import element_bytes, step_kv_bytes
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.build import build_graph
from legato.model.cost import layer_weights_read, parameter_count, position_bytes, step_weight_bytes
from legato.oracle.trace.reads import bytes_by_op
from legato.plan.abi import HEADER_BYTES
from legato.plan.layout import WeightLayout
from legato.weights.codecs import BF16
from legato.weights.codecs.fp8 import FP8_ROWS
from legato.weights.codecs.lossless import LOSSLESS
from legato.weights.packed import Packed

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


def graph_of(folder):
    return open_checkpoint(folder, "dummy").graph


def test_a_tied_model_reads_every_parameter():
    assert step_weight_bytes(graph_of(SHAPES / "Llama-3.2-1B")) == 2 * 1_235_814_400


def test_an_untied_embedding_is_stored_but_not_read():
    graph = graph_of(SHAPES / "Llama-3.1-8B")
    assert parameter_count(graph) == 8_030_261_248
    assert step_weight_bytes(graph) == 2 * (8_030_261_248 - 128_256 * 4096)


def test_kv_is_that_of_the_mean_position():
    assert step_kv_bytes(graph_of(SHAPES / "Llama-3.2-1B"), range(32, 159)) == 96 * 32 * 1024


def test_a_window_caps_its_own_layers_alone(tiny_model):
    key_and_value = 2 * 2 * 128 * 2
    assert (
        step_kv_bytes(graph_of(tiny_model("qwen3")), range(999, 1000)) == (1000 + 70 + 1000) * key_and_value
    )


def test_layers_that_differ_count_block_by_block():
    windowed = replace(ATTENTION, heads=3, kv_heads=3, head_dim=32, window=10)
    graph = build_graph(spec_of((ATTENTION, MLP, MLP), (MLP,), (windowed, ATTENTION, EXPERTS)))
    hidden, vocab = graph.spec.hidden, graph.spec.vocab
    attentions = hidden * (2 * (2 * 256 + 2 * 128) + 4 * 96)
    mlps, router, expert, norms = 3 * 3 * hidden * 72, 5 * hidden, 3 * hidden * 40, 7 * hidden
    layers = attentions + mlps + router + 2 * expert + norms
    assert layer_weights_read(graph) == layers
    assert step_weight_bytes(graph) == 2 * (layers + hidden + vocab * hidden)
    assert parameter_count(graph) == layers + 3 * expert + hidden + 2 * vocab * hidden
    assert position_bytes(graph) == 2 * 2 * (2 * 128 + 96)
    assert step_kv_bytes(graph, range(99, 100)) == 2 * 2 * (100 * 2 * 128 + 10 * 96)


def test_only_the_experts_in_use_are_read():
    graph, expert = graph_of(SHAPES / "Qwen3-30B-A3B"), 2 * 3 * 2048 * 768
    assert step_weight_bytes(graph, 128) == 2 * parameter_count(graph) - 2 * 151_936 * 2048
    assert step_weight_bytes(graph, 128) - step_weight_bytes(graph) == 48 * 120 * expert
    assert step_weight_bytes(graph, 8.5) - step_weight_bytes(graph) == 24 * expert


@pytest.mark.parametrize(("format", "bits"), [(LOSSLESS, 12), (FP8_ROWS, 8)])
def test_each_matrix_counts_in_its_own_format(format, bits):
    graph = graph_of(SHAPES / "Qwen3-30B-A3B")
    matrices = WeightLayout(graph).matrices
    narrow = ("embedding", "head", "layers.0.expert_down")
    packed = {name: Packed(m, format if name in narrow else BF16, "meta") for name, m in matrices.items()}
    sizes = element_bytes(Mock(KernelBackend, weights=Mock(packed=packed)))
    head = 151_936 * 2048 * bits // 8 + 151_936 // 8 * 2 * HEADER_BYTES
    down = 2048 * 768 * bits // 8 + 2048 // 8 * HEADER_BYTES  # a short tile has a whole header
    saved = 2 * 151_936 * 2048 - head + 8 * (2 * 2048 * 768 - down)
    assert step_weight_bytes(graph, 8, sizes) == step_weight_bytes(graph) - saved

    op_bytes = bytes_by_op(graph, [0], dict.fromkeys(range(48), 8), sizes)
    assert op_bytes["HEAD"] == head + 2 * 2048
    assert op_bytes["EXPERT_DOWN"] == 8 * (down + 47 * 2 * 2048 * 768)
