"""`verify` passes on the GPU: tiny odd shapes, full shapes, trained weights and long positions."""

import time

import pytest
from tiny_models import TINY

from legato.oracle.report import Status
from legato.oracle.table import print_report
from legato.oracle.verify import verify

pytestmark = pytest.mark.gpu

SHAPES = ("Qwen2.5-0.5B", "Qwen3-0.6B", "Llama-3.2-1B", "Mistral-7B-v0.3", "Llama-3.1-8B", "Qwen3-8B")
# At 8,192, the spans of a model with one KV head have gone once round all its splits.
POSITIONS = {"Llama-3.2-1B": (256, 4096), "llama-long": (8192, 32_768)}


@pytest.mark.parametrize("name", [*TINY, "llama-long", "trained", *SHAPES])
def test_verify_passes(name, locate):
    folder, load_format = locate(name)
    start = time.perf_counter()
    report = verify(folder, device="cuda", load_format=load_format, positions=POSITIONS.get(name, ()))
    print(f"\n{name}: {time.perf_counter() - start:.1f} s")
    print_report(report)
    assert report.backend == "cuda"
    assert {outcome.status for outcome in report.checks.values()} == {Status.PASSED}, report.failures
