"""`verify` on the emulator catches a fault in each op and epilogue of the newer families, and names it."""

import pytest
from planted_faults import Fault, plant
from tiny_models import NEWER, write_config

from legato.oracle.checks import Checks
from legato.oracle.report import Status
from legato.oracle.verify import verify

# The emulator's time grows with the rows of the matrices.
SMALL = {"hidden_size": 64, "vocab_size": 131, "vocab_size_per_layer_input": 131}

# fmt: off
FAULTS = {
    "gain without its 1": Fault(
        "ops/gemv/input.cuh", "ptx::multiply_add_bf16(pair, weights, pair)",
        "ptx::multiply_bf16(pair, weights)", (0, "QKV"), model="gemma3"),
    "uncapped logits": Fault(
        "sampling/logits.cuh", "capped(logit, LOGIT_CAP)", "logit", (3, "HEAD"), model="gemma3"),
    "branch normed by a part of its squares": Fault(
        "ops/branch_norm.cuh", "(blocks.z + blocks.w)", "blocks.z", (0, "POST_MIXER"), model="gemma3"),
    "dropped layer scalar": Fault(
        "ops/branch_norm.cuh", "ptx::low_bf16(scalar)", "1.0f", (0, "POST_INPUT"), model="gemma4"),
    "first layer's input in every layer": Fault(
        "ops/layer_inputs.cuh", "layer * INPUT_FRAGMENTS + first", "first", (1, "LAYER_INPUTS"),
        model="gemma4"),
    "one norm for both branches": Fault(
        "ops/branch_norm.cuh", "other_scale, weights.second", "other_scale, weights.first", (0, "PAIR_NORM"),
        model="gemma4-moe"),
    "a neighbour's expert factor": Fault(
        "ops/route.cuh", "own_expert % 2 ?", "own_expert % 2 == 0 ?", (0, "ROUTE"), model="gemma4-moe"),
    "shared expert's gate reversed": Fault(
        "ops/route.cuh", "sigmoid(logit_at(AT))", "sigmoid(-logit_at(AT))", (0, "SHARED_DOWN"),
        model="qwen3.5-moe"),
    "unclamped gate": Fault(
        "../common/activation.cuh", "x = at_most(x, SWIGLU_LIMIT);", "", (0, "EXPERT_GATE_UP"),
        model="gpt-oss"),
    "unweighted expert bias": Fault(
        "ops/gemv/row_operands.cuh", "me.shared.routing.weights[row][slot]", "1.0f", (0, "EXPERT_DOWN"),
        model="gpt-oss"),
    "heads: queries that never grow": Fault(
        "ops/attention/heads.cuh", "position / H::QUERY_SCALING_PERIOD", "0", (0, "ATTEND"),
        model="ministral3", position=40),
    "heads: values without their norm": Fault(
        "ops/attention/heads.cuh", "H::VALUE_NORM ?", "false ?", (0, "ATTEND"), model="gemma4-moe"),
    "heads: RoPE in a layer that has none": Fault(
        "ops/attention/heads.cuh", "H::SKIPS_ROPE && task.rope == NONE", "false", (0, "ATTEND"),
        model="smollm3"),
    "delta: a convolution's past reversed": Fault(
        "ops/delta/inputs.cuh", "at(3), at(2), at(1)", "at(1), at(2), at(3)", (0, "DELTA"),
        model="qwen3.5-moe"),
    "delta: an output norm without its weight": Fault(
        "ops/delta/inputs.cuh", "y[1] * norm_weight", "y[1]", (0, "DELTA"), model="qwen3.5-moe"),
    "heads: a neighbour's gate": Fault(
        "ops/attend.cuh", "i * H::QUERY_GROUP + first + query, y", "query ^ 1, y", (1, "ATTEND"),
        model="qwen3.5-moe"),
    "heads: a sink in every warp": Fault(
        "ops/attention/softmax.cuh", "me.warp < H::TEAM_WARPS &&", "", (0, "ATTEND"), model="gpt-oss"),
    "heads: scores of one slice": Fault(
        "ops/attention/softmax.cuh", "int slice = 1;", "int slice = 2;", (0, "ATTEND"), model="gemma4-moe"),
    "heads: shared keys under the queries' norm": Fault(
        "ops/attention/heads.cuh", "task.other_norm_weight", "task.other_norm_weight - H::HEAD_DIM",
        (2, "ATTEND"), model="gemma4"),
}
# fmt: on


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, tmp_path, monkeypatch):
    fault = FAULTS[name]
    monkeypatch.setattr(Checks, "_top1", lambda _: pytest.fail("the checks of arithmetic have all passed"))
    folder = write_config({"head_dim": 64} | NEWER[fault.model] | SMALL, tmp_path / "model")
    options = {"load_format": "dummy", "num_sms": 3, "steps": 3, "fail_fast": True}
    kernels = plant(fault, tmp_path)
    report = verify(folder, device="emulator", kernels=kernels, positions=[fault.position], **options)
    assert report.checks["build"].status is Status.PASSED, report.checks["build"].detail
    (outcome,) = report.failures.values()
    assert outcome.departure, outcome.detail
    assert outcome.departure.layer == fault.departs[0]
    assert fault.departs[1] in outcome.departure.ops
