"""`legato verify` and `legato trace` with ranks of the torch backend."""

import json
from dataclasses import replace

import pytest
import torch
from torch_faults import damage_output
from typer.testing import CliRunner

from legato.backends.choice import choose_backend
from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.build import DecodeBuild
from legato.checkpoint.checkpoint import open_checkpoint
from legato.cli.main import app
from legato.distributed.group import mirrored
from legato.model.spec import Split
from legato.oracle import precompile
from legato.oracle.coverage import stress_variants
from legato.oracle.report import Status
from legato.oracle.under_test import BackendUnderTest
from legato.oracle.verify import verify
from legato.plan.planner import plan
from legato.plan.program import Machine


def _in_threads(device, split):
    """Processes would take seconds to start, and would not see a test's patches."""
    return replace(choose_backend(device), split=split)


@pytest.fixture
def verify_damaged(tiny_model, monkeypatch):
    """With `damage` called on what one op has just written on one rank."""
    monkeypatch.setattr("legato.backends.resolve.place_ranks", _in_threads)

    def run(name, place, damage, **options):
        rank, layer, label = place
        damage_output(monkeypatch, layer, label, damage, rank)
        options |= {"steps": 2, "positions": [4], "fail_fast": True}
        return verify(tiny_model(name), device="cpu", tensor_parallel_size=4, **options)

    return run


@pytest.mark.parametrize(
    ("name", "by_experts", "place", "ops"),
    [
        ("qwen3", False, (3, 1, "QKV"), ("QKV",)),
        ("qwen3", False, (2, 1, "OUT"), ("OUT", "SUM_OUT")),
        ("qwen3", False, (1, 3, "HEAD"), ("HEAD",)),
        ("mixtral", False, (3, 1, "SUM_DOWN"), ("EXPERT_DOWN", "SUM_DOWN")),
        ("olmoe", True, (1, 1, "SUM_DOWN"), ("EXPERT_DOWN", "SUM_DOWN")),
    ],
)
def test_a_mismatch_on_one_rank_names_its_op(name, by_experts, place, ops, verify_damaged):
    report = verify_damaged(name, place, torch.neg_, enable_expert_parallel=by_experts)
    (outcome,) = report.failures.values()
    assert (outcome.departure.layer, outcome.departure.ops) == (place[1], ops)


def test_a_rank_that_drifts_within_tolerance_fails(verify_damaged):
    report = verify_damaged("qwen3", (2, 2, "SUM_DOWN"), _nudge)
    assert list(report.failures) == ["ranks agree"]
    assert "of rank 2 differs" in report.failures["ranks agree"].detail


def _nudge(update):
    """The last bit of a few values: one alone could be lost when the stream is rounded."""
    update.view(torch.int16)[0, :16] ^= 1
    return update


def test_a_rank_that_raises_fails_its_row(verify_damaged):
    report = verify_damaged("qwen3", (1, 0, "QKV"), lambda out: 1 / 0)
    (outcome,) = report.failures.values()
    assert outcome.detail.startswith("rank 1 failed: ZeroDivisionError")
    assert report.checks["top-1"].status is Status.NOT_RUN


@mirrored
def _written_slots(backend):
    return backend.group.collect(int(backend.kv.parts[0][0, :, 0, 0].isfinite().sum()))


def test_every_ranks_kv_is_poisoned_and_branched(tiny_model):
    choice = _in_threads("cpu", Split(2))
    tested = BackendUnderTest(open_checkpoint(tiny_model("mistral")), choice, KernelOptions(), range(10))
    tested.logits(range(4, 10))
    tested.begin(4)
    assert _written_slots(tested.backend) == [4, 4]
    tested.branch([3])
    assert _written_slots(tested.backend) == [10 + 3, 10 + 3]
    tested.backend.group.close()


@pytest.mark.parametrize("in_one_launch", [False, True])
def test_precompiling_uses_the_header_that_the_ranks_will_need(in_one_launch, tiny_model, monkeypatch):
    monkeypatch.setattr(DecodeBuild, "compile", DecodeBuild.header)
    program = plan(open_checkpoint(tiny_model("mistral")).shard_spec(Split(2)), Machine(2))
    loaded = DecodeBuild(program, in_one_launch=in_one_launch)
    _, delayed, _ = precompile.start_compiling(loaded, [program], (), ())
    assert delayed.result() == DecodeBuild(program, jitter=True, in_one_launch=in_one_launch).header()


@pytest.mark.parametrize(("ranks", "workers", "counts"), [(2, 4, {40, 1}), (4, 4, {37, 1}), (4, 37, {36, 1})])
def test_stress_varies_the_sms_within_the_emulators_limit(ranks, workers, counts):
    variants = stress_variants(KernelOptions(workers), "emulator", workers, ranks)
    assert {variant.num_sms for variant in variants} == {workers, *counts}


def _command(name, folder, *arguments):
    result = CliRunner().invoke(app, [name, str(folder), "--device", "cpu", "-tp", "2", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_ranks_in_processes_pass_with_fp8(tiny_model):
    arguments = "--enable-expert-parallel", "--quantization", "fp8", "--steps", 2, "--position", 4, "--json"
    report = json.loads(_command("verify", tiny_model("olmoe"), *arguments))
    assert report["ranks"] == {"count": 2, "expert_parallel": True, "processes": ["cpu", "cpu"]}
    assert report["checks"]["ranks agree"]["status"] == "passed"
    assert report["checks"]["divergence from bf16"]["status"] == "measured"


def test_ranks_in_processes_are_traced(tiny_model, tmp_path):
    text = _command("trace", tiny_model("mistral"), "--position", 1, "-o", tmp_path / "step.json")
    assert "2 ranks in processes on cpu; their clocks are aligned" in text
    assert '"rank 1, SUM_OUT"' in (tmp_path / "step.json").read_text()
