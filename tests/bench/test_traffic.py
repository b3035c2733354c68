from pathlib import Path

import pytest

from legato.bench.traffic import step_kv_bytes, step_weight_bytes, stored_weight_bytes
from legato.checkpoint.checkpoint import open_checkpoint
from legato.oracle.trace.reads import bytes_by_op
from legato.plan.abi import HEADER_BYTES, Op
from legato.plan.formats import Format
from legato.plan.layout import WeightLayout
from legato.weights.packed import Packed

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


def spec_of(folder):
    return open_checkpoint(folder, "dummy").spec


def test_a_tied_model_reads_every_parameter():
    assert step_weight_bytes(spec_of(SHAPES / "Llama-3.2-1B")) == 2 * 1_235_814_400


def test_an_untied_embedding_is_stored_but_not_read():
    spec = spec_of(SHAPES / "Llama-3.1-8B")
    assert stored_weight_bytes(spec) == 2 * 8_030_261_248
    assert step_weight_bytes(spec) == 2 * (8_030_261_248 - 128_256 * 4096)


def test_kv_is_that_of_the_mean_position():
    assert step_kv_bytes(spec_of(SHAPES / "Llama-3.2-1B"), range(32, 159)) == 96 * 32 * 1024


def test_a_window_caps_its_own_layers_alone(tiny_model):
    key_and_value = 2 * 2 * 128 * 2
    assert step_kv_bytes(spec_of(tiny_model("qwen3")), range(999, 1000)) == (1000 + 70 + 1000) * key_and_value


def test_only_the_experts_in_use_are_read():
    spec, expert = spec_of(SHAPES / "Qwen3-30B-A3B"), 2 * 3 * 2048 * 768
    assert step_weight_bytes(spec, 128) == stored_weight_bytes(spec) - 2 * 151_936 * 2048
    assert step_weight_bytes(spec, 128) - step_weight_bytes(spec) == 48 * 120 * expert
    assert step_weight_bytes(spec, 8.5) - step_weight_bytes(spec) == 24 * expert


@pytest.mark.parametrize(("format", "bits"), [(Format.LOSSLESS, 12), (Format.FP8_ROWS, 8)])
def test_each_matrix_counts_in_its_own_format(format, bits):
    spec = spec_of(SHAPES / "Qwen3-30B-A3B")
    matrices = WeightLayout(spec).matrices
    narrow = ("embedding", "head", "layers.0.expert_down")
    packed = [Packed(m, format if name in narrow else Format.BF16, "meta") for name, m in matrices.items()]
    head = 151_936 * 2048 * bits // 8 + 151_936 // 8 * 2 * HEADER_BYTES
    down = 2048 * 768 * bits // 8 + 2048 // 8 * HEADER_BYTES  # a short tile has a whole header
    saved = 2 * 151_936 * 2048 - head + 8 * (2 * 2048 * 768 - down)
    assert step_weight_bytes(spec, 8, packed) == step_weight_bytes(spec) - saved

    op_bytes = bytes_by_op(spec, [0], dict.fromkeys(range(48), 8), packed)
    assert op_bytes[Op.HEAD] == head + 2 * 2048
    assert op_bytes[Op.EXPERT_DOWN] == 8 * (down + 47 * 2 * 2048 * 768)
