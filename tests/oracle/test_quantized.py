"""`legato verify` on FP8 and lossless weights."""

import json
import weakref

import pytest
import torch
from fp8_models import save_fp8
from planted_faults import MODELS
from tiny_models import TINY, write_config
from typer.testing import CliRunner

from legato.backends.choice import choose_backend
from legato.backends.kernel_options import KernelOptions
from legato.checkpoint.checkpoint import Checkpoint, open_checkpoint
from legato.checkpoint.scaled import ScaledEntry
from legato.cli.main import app
from legato.engine import memory
from legato.oracle import under_test
from legato.oracle.checks import Checks
from legato.oracle.coverage import choose_coverage
from legato.oracle.divergence import kl_divergences
from legato.oracle.reference_weights import ReferenceWeights
from legato.oracle.report import Status
from legato.oracle.verify import verify

CPU = torch.device("cpu")
DIVERGENCE = "divergence from bf16"
BRIEF = {"device": "cpu", "steps": 3, "positions": [4]}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("mixtral", "blocks"), ("granite-moe", "channel"), ("granite-moe", "tensor"), ("llama", "AutoFP8")],
)
def test_the_reference_dequantises_the_files_exactly(name, kind, tiny_model, tmp_path):
    folder = save_fp8(tiny_model(name), tmp_path / "fp8", kind, exact_folder=tmp_path / "exact")
    checkpoint = open_checkpoint(folder)
    ours, exact = (ReferenceWeights(each, CPU) for each in (checkpoint, open_checkpoint(tmp_path / "exact")))
    for key in checkpoint.state_keys:
        assert torch.equal(ours[key].float(), exact[key]), key


def test_a_published_checkpoint_passes_unless_its_scales_are_misread(tiny_model, tmp_path, monkeypatch):
    folder = save_fp8(tiny_model("llama"), tmp_path, "blocks")
    report = verify(folder, **BRIEF)
    assert (report.passed, report.quantization, DIVERGENCE in report.checks) == (True, "fp8", False)

    slices = ScaledEntry.slices
    monkeypatch.setattr(
        ScaledEntry,
        "slices",
        lambda *given: (run._replace(scales=run.scales.flip(1)) for run in slices(*given)),
    )
    (outcome,) = verify(folder, fail_fast=True, **BRIEF).failures.values()
    assert (outcome.departure.layer, outcome.departure.ops) == (0, ("QKV",))


@pytest.mark.parametrize(("name", "load_format"), [("granite-moe", "auto"), ("mistral", "dummy")])
def test_quantising_at_load_passes_and_its_divergence_is_apart(name, load_format, tiny_model):
    arguments = ["--quantization", "fp8", "--load-format", load_format, "--steps", "8", "--position", "4"]
    result = CliRunner().invoke(
        app, ["verify", str(tiny_model(name)), "--device", "cpu", "--json", *arguments]
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["quantization"]) == (0, "fp8")
    status, figures = (report["checks"][DIVERGENCE][key] for key in ("status", "figures"))
    assert status == "measured"
    assert 5 * figures["bf16_mean"] < figures["mean"] < figures["maximum"] < 1


def test_a_backend_that_keeps_the_bf16_weights_fails(tiny_model, monkeypatch):
    monkeypatch.setattr(Checkpoint, "slices", lambda self, *given: self._weights.slices(*given))
    monkeypatch.setattr(Checkpoint, "_exact_slices", Checkpoint.slices)
    report = verify(tiny_model("llama"), quantization="fp8", fail_fast=True, **BRIEF)
    assert list(report.failures) == ["decode alone, 0-2"]


def test_the_divergence_is_from_the_original():
    even, skewed = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log() + 7
    assert kl_divergences(even, skewed).item() == pytest.approx(0.5108, abs=1e-4)


def test_the_torch_backend_does_not_pass_as_lossless(tmp_path):
    report = verify(
        write_config(TINY["llama"], tmp_path), load_format="dummy", quantization="lossless", **BRIEF
    )
    assert report.passed
    assert report.checks["lossless"].status is Status.NOT_APPLICABLE


def _lossless_on_the_emulator(folder):
    """That check alone, since the others cost several builds."""
    original = open_checkpoint(write_config(MODELS["dense"], folder), "dummy")
    coverage = choose_coverage(original.spec, "emulator", 2, [2])
    packed, choice = original.with_quantization("lossless"), choose_backend("emulator")
    checks = dict(Checks(packed, original, choice, KernelOptions(3), coverage))
    assert checks["build"]().status is Status.PASSED
    return checks["lossless"]()


def test_lossless_passes_until_one_weight_loses_a_bit(tmp_path, monkeypatch):
    assert _lossless_on_the_emulator(tmp_path).status is Status.PASSED
    slices = Checkpoint.slices

    def lossy(self, name, device):
        for rows in slices(self, name, device):
            if self.quantization == "lossless" and name == ("embedding" if self.spec.tied_head else "head"):
                rows.view(torch.int16)[-1, -1] ^= 1
            yield rows

    monkeypatch.setattr(Checkpoint, "slices", lossy)
    outcome = _lossless_on_the_emulator(tmp_path)
    assert (outcome.status, "position 0 differ" in outcome.detail) == (Status.FAILED, True)


def test_lossless_never_holds_both_models(tmp_path, monkeypatch):
    open_backend, loaded = under_test.open_backend, []

    def open_alone(*given):
        assert not any(weights() for weights in loaded)
        backend = open_backend(*given)
        loaded.append(weakref.ref(backend.weights))
        return backend

    monkeypatch.setattr(under_test, "open_backend", open_alone)
    _lossless_on_the_emulator(tmp_path)
    assert len(loaded) == 2


def test_lossless_is_not_judged_where_bf16_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 0)
    outcome = _lossless_on_the_emulator(tmp_path)
    assert (outcome.status, "does not fit" in outcome.detail) == (Status.NOT_APPLICABLE, True)
