"""The self-check, with the emulator as a card that copies in pieces."""

import pytest
import torch
from planted_faults import Fault, plant

from legato.backends import trial
from legato.jit import self_check

check = self_check.self_check.__wrapped__  # as each new process would


@pytest.fixture(autouse=True)
def _as_rtx3090(monkeypatch):
    monkeypatch.setenv("LEGATO_AS_CARD", "rtx3090")


def test_the_kernel_passes_its_trial():
    assert trial.find_fault("emulator") is None


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_wrong_logits_fail_it(monkeypatch, factor):
    reference = trial._logits

    def logits(choice, checkpoint, kernels):
        right = reference(trial.BackendChoice("torch", "cpu", ""), checkpoint, kernels)
        return right * factor if choice.name == "emulator" else right

    monkeypatch.setattr(trial, "_logits", logits)
    assert "differ from torch's" in trial.find_fault("emulator")


def test_a_fault_on_the_gpu_fails_it_but_a_lack_of_memory_does_not(monkeypatch):
    def verdict(error):
        def logits(choice, checkpoint, kernels):
            if choice.name != "torch":
                raise torch.AcceleratorError(f"CUDA error: {error}\nCompile with `TORCH_USE_CUDA_DSA`")

        monkeypatch.setattr(trial, "_logits", logits)
        return trial.find_fault("emulator")

    assert verdict("misaligned address") == "CUDA error: misaligned address"
    with pytest.raises(torch.AcceleratorError):
        verdict("out of memory")


def test_a_planted_fault_refuses_the_kernel(tmp_path):
    fault = Fault("runtime/producer.cuh", "copy.source + $first$ + at)", "(first ^ 16)")
    refusal = check("emulator", "rtx3090", str(tmp_path), plant(fault, tmp_path))
    assert "FAILED THEIR SELF-CHECK on rtx3090: their logits differ" in refusal


def test_pieces_that_nobody_waits_for_are_a_fault(tmp_path):
    fault = Fault("runtime/producer.cuh", "ptx::arrive_after_pieces(", "ptx::arrive(")
    assert "unwritten memory" in trial.find_fault("emulator", plant(fault, tmp_path))


@pytest.fixture
def run_as_trial(tmp_path, monkeypatch):
    """`run_as_trial(code)` is the check's result if that is its trial."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(self_check, "_TRIAL", "stub_trial")

    def run(code, setup="driver 1"):
        (tmp_path / "stub_trial.py").write_text(code)
        return check("cuda:0", "X", setup)

    return run


PASSES, FAILS = (f"print('noise'); print({self_check.VERDICT + fault!r})" for fault in ("", "wrong"))


def test_a_verdict_is_remembered_until_the_setup_changes(run_as_trial, tmp_path):
    refusal = run_as_trial(FAILS)
    assert "on X: wrong. Please report" in refusal
    assert f"delete {tmp_path / 'cache'}" in refusal
    assert run_as_trial(PASSES) == refusal
    assert run_as_trial(PASSES, "driver 2") is None
    assert run_as_trial(FAILS, "driver 2") is None


def test_a_hang_is_a_failure(run_as_trial, monkeypatch):
    monkeypatch.setattr(self_check, "_TIMEOUT_SECONDS", 0.2)
    assert "SELF-CHECK on X: they had not finished" in run_as_trial("import time; time.sleep(60)")


def test_a_crash_refuses_the_kernel_for_this_run_only(run_as_trial):
    assert "could not run on X: MemoryError: taken" in run_as_trial("raise MemoryError('taken')")
    assert run_as_trial(PASSES) is None
