"""A neighbour on the same card gets SMs and time, and never makes the kernel give up."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from legato.backends.cuda import CudaBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.checkpoint.checkpoint import open_checkpoint
from legato.plan.abi import PAGE_POSITIONS

pytestmark = pytest.mark.gpu

SHAPE = Path(__file__).parents[2] / "benchmarks" / "shapes" / "Llama-3.2-1B"
STEPS = 1024  # most of a second
PAGES = range(STEPS // PAGE_POSITIONS)

BUSY_PROCESS = """
import torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
(a @ a).sum().item()
print("busy", flush=True)
for _ in range(20_000):
    (a @ a).sum().item()
"""


@pytest.fixture
def backend(room):
    room(3 * 10**9)
    return CudaBackend(open_checkpoint(SHAPE, "dummy"), torch.device("cuda", 0), len(PAGES), STEPS)


def _launch(backend, **limits):
    return backend.decode_batch(
        [SequenceInput(Row(0, PAGES), [7], SamplingMetadata(backend.spec.vocab))], STEPS, **limits
    )


def test_a_neighbour_runs_on_the_sms_that_are_left(backend):
    backend.configure(KernelOptions(num_sms=96))
    a = torch.randn(512, 512, device="cuda")
    expected = (a * a).sum().item()  # loading a kernel would wait for ours
    with closing(_launch(backend)) as samples:
        next(samples)
        assert (a * a).sum().item() == expected
        assert not backend.executable.launcher.done()


def test_a_launch_gives_way_in_time_even_if_nobody_reads(backend):
    backend.configure(KernelOptions())
    with closing(_launch(backend, seconds=0.01)) as samples:
        next(samples)
        backend.executable.launcher.wait()  # nothing has asked it to leave
        assert len(list(samples)) < 20


def test_being_time_sliced_trips_no_deadline(backend):
    backend.configure(KernelOptions(deadline_seconds=0.003))  # about a time slice
    alone = list(_launch(backend))
    with subprocess.Popen([sys.executable, "-c", BUSY_PROCESS], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout.readline() == b"busy\n"
            assert list(_launch(backend)) == alone
            assert neighbour.poll() is None
        finally:
            neighbour.kill()
