"""`verify` on the emulator passes the shipped kernel, and catches each planted fault."""

import pytest
from planted_faults import FAULTS, MODELS, Fault, copy_kernels, plant
from tiny_models import write_config

from legato.oracle.report import Status
from legato.oracle.verify import verify


def _verify(model, kernels):
    folder = write_config(MODELS[model], kernels.parent / "model")
    options = {"load_format": "dummy", "num_sms": 3, "steps": 3, "fail_fast": True}
    return verify(folder, device="emulator", kernels=kernels, **options)


def test_an_unchanged_copy_passes_every_check(tmp_path):
    report = _verify("experts", copy_kernels(tmp_path))
    assert report.backend == "emulator"
    assert {outcome.status for outcome in report.checks.values()} == {Status.PASSED}, report


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, tmp_path):
    fault = FAULTS[name]
    report = _verify(fault.model, plant(fault, tmp_path))
    assert report.checks["build"].status is Status.PASSED, report.checks["build"].detail
    assert not report.passed
    ((check, outcome),) = report.failures.items()
    print(f"\n{name}: {check}: {outcome.departure or outcome.detail}")
    assert check.startswith(fault.caught_by)
    if fault.departs:
        layer, op = fault.departs
        assert outcome.departure, outcome.detail
        assert outcome.departure.layer == layer
        assert op in outcome.departure.ops


def test_a_compile_error_is_a_failed_row(tmp_path):
    kernels = plant(Fault("kernel.cu", "ptx::sync_block();", "no_such_function();"), tmp_path)
    build, *rest = _verify("dense", kernels).checks.values()
    assert build.status is Status.FAILED
    assert "no_such_function" in build.detail
    assert {outcome.status for outcome in rest} == {Status.NOT_RUN}


def test_a_missing_anchor_is_loud(tmp_path):
    with pytest.raises(AssertionError, match="0 times"):
        plant(Fault("kernel.cu", "long gone", ""), tmp_path)
