"""`legato verify` on the torch backend: its table, its refusals, and faults planted in Python."""

import itertools
import json
from dataclasses import replace

import pytest
from smollm2_slice import save_slice
from tiny_models import TINY, write_config
from typer.testing import CliRunner

from legato.backends import torch_backend
from legato.backends.torch_backend import TorchBackend
from legato.checkpoint import families
from legato.checkpoint.checkpoint import open_checkpoint
from legato.cli.main import app
from legato.jit.sources import PACKAGED_KERNELS
from legato.oracle.coverage import choose_coverage
from legato.oracle.report import Status
from legato.oracle.verify import verify
from legato.plan import planner
from legato.plan.abi import Op


def _command(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments), "--device", "cpu"])


def _damage(monkeypatch, layer, op, damage):
    """Have the torch backend call `damage` on what one op has just written."""
    bind = TorchBackend._bind

    def damaged_bind(self, task):
        action = bind(self, task)
        return (lambda step: damage(action(step))) if (task.layer, task.op) == (layer, op) else action

    monkeypatch.setattr(TorchBackend, "_bind", damaged_bind)


@pytest.mark.parametrize("name", TINY)
def test_every_tiny_model_passes(name, tiny_model):
    report = verify(tiny_model(name), device="cpu")
    assert report.passed, report.failures


@pytest.mark.slow
def test_trained_weights_pass(smollm2, tmp_path):
    save_slice(smollm2, tmp_path)
    report = verify(tmp_path, device="cpu")
    assert report.passed, report.failures


def test_what_needs_a_kernel_is_not_shown_as_passed(tmp_path):
    result = _command(write_config(TINY["llama"], tmp_path), "--load-format", "dummy", "--steps", 4, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["backend"]) == (0, True, "torch")
    assert {name: outcome["status"] for name, outcome in report["checks"].items()} == {
        "build": "not applicable",
        "static check": "passed",
        "decode alone, 0-3": "passed",
        "after prefill, 254-257": "passed",
        "top-1": "passed",
        "sampling": "passed",
        "repetition": "passed",
        "stress": "not applicable",
    }


@pytest.mark.parametrize(
    ("layer", "op"),
    [(0, Op.EMBED), (1, Op.QKV), (2, Op.ATTEND), (1, Op.OUT), (2, Op.GATE_UP), (0, Op.DOWN), (3, Op.HEAD)],
)
def test_the_table_names_the_op_that_departs(layer, op, tiny_model, monkeypatch):

    _damage(monkeypatch, layer, op, lambda out: out.neg_())
    result = _command(tiny_model("qwen3"), "--steps", 4)
    assert result.exit_code == 1
    assert "torch backend on cpu" in result.stdout
    assert f"decode alone, 0-3: at position 0, {op.name} of layer {layer} departs first" in result.stdout


def test_nan_fails_and_the_json_stays_valid(tiny_model, monkeypatch):
    _damage(monkeypatch, 1, Op.GATE_UP, lambda out: out.fill_(float("nan")))
    result = _command(tiny_model("llama"), "--steps", 4, "--json")
    checks = json.loads(result.stdout, parse_constant=pytest.fail)["checks"]
    assert result.exit_code == 1
    assert checks["decode alone, 0-3"]["departure"]["ops"] == ["GATE_UP"]
    assert checks["top-1"]["status"] == "failed"


def test_a_drift_within_tolerance_fails_repetition(tiny_model, monkeypatch):
    calls = itertools.count()
    _damage(monkeypatch, 2, Op.HEAD, lambda logits: logits.mul_(1 + 1e-6 * next(calls)))
    report = verify(tiny_model("llama"), device="cpu", steps=4)
    assert list(report.failures) == ["repetition"]
    assert report.failures["repetition"].departure.ops == ("HEAD",)


def test_a_sampler_that_ignores_the_seed_fails(tiny_model, monkeypatch):
    sample = torch_backend.sample
    monkeypatch.setattr(torch_backend, "sample", lambda row, draw, at: sample(row, replace(draw, seed=0), at))
    report = verify(tiny_model("llama"), device="cpu", steps=4, fail_fast=True)
    assert list(report.failures) == ["sampling"]
    assert report.checks["repetition"].status is Status.NOT_RUN


def test_an_unsafe_program_fails_the_static_check(tiny_model, monkeypatch):
    plan = planner.plan_unchecked

    def reversed_plan(*arguments):
        program = plan(*arguments)
        return replace(program, queues=tuple(queue[::-1] for queue in program.queues))

    monkeypatch.setattr(planner, "plan_unchecked", reversed_plan)
    assert list(verify(tiny_model("llama"), device="cpu", steps=4).failures) == ["static check"]


def test_a_shape_that_the_kernel_refuses_is_still_judged(tmp_path):
    folder = write_config(TINY["llama"] | {"head_dim": 32}, tmp_path)
    report = verify(folder, device="cpu", load_format="dummy", steps=4)
    assert report.passed, report.failures
    assert report.checks["static check"].status is Status.NOT_APPLICABLE


def test_a_mistake_in_legatos_tensor_names_is_caught(tiny_model, monkeypatch):
    monkeypatch.setitem(families._LAYER_MODULES, "gate", "mlp.up_proj")
    monkeypatch.setitem(families._LAYER_MODULES, "up", "mlp.gate_proj")
    (outcome,) = verify(tiny_model("llama"), device="cpu", steps=4, fail_fast=True).failures.values()
    assert (outcome.departure.layer, outcome.departure.ops) == (0, ("GATE_UP",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--kernels", PACKAGED_KERNELS), "this is the torch backend"),
        (("--kernels", PACKAGED_KERNELS / "decode"), "has no decode/ folder"),
        (("--steps", 1), "steps must be"),
        (("--steps", 4096), "limit of 4,096"),
        (("--position", 0), "position must be"),
        (("--position", 4096), "limit of 4,096"),
        (("--num-sms", 0), "num_sms must be"),
    ],
)
def test_a_wrong_argument_gets_one_message(arguments, message, tiny_model):
    result = _command(tiny_model("llama"), *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_runs_cross_the_edges_and_stay_in_the_context(tiny_model):
    spec = open_checkpoint(tiny_model("qwen2")).spec
    assert choose_coverage(spec, "emulator", None, ()).runs == (range(18), range(253, 259), range(297, 303))
    assert choose_coverage(replace(spec, vocab=50_000), "emulator", None, ()).runs[1] == range(255, 258)
    assert choose_coverage(spec, "cuda", 8, (1, 4095)).runs == (range(8), range(1, 9), range(4088, 4096))
    assert choose_coverage(replace(spec, max_positions=100), "cuda", None, ()).runs == (
        range(100),
        range(76, 100),
    )
