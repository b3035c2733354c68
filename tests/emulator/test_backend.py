"""The real kernel in the emulator: stalls, stopping, speed, and the build."""

import shutil
import signal

import pytest
import torch
from reference import assert_within_tolerance

from legato.backends.emulator.backend import EmulatorBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.protocol import Row, SamplingMetadata
from legato.checkpoint.checkpoint import open_checkpoint
from legato.errors import DeviceError, InputError, KernelError
from legato.jit.sources import PACKAGED_KERNELS
from legato.plan.abi import NONE, TASK_WORDS, Task

START = Row(0, [0, 1, 2, 3])
GREEDY = SamplingMetadata(1003)


@pytest.fixture
def load(tiny_model):
    def load(run_watchdog=False, quantization="none", **options):
        checkpoint = open_checkpoint(tiny_model("llama")).with_quantization(quantization)
        return EmulatorBackend(checkpoint, 4, 256, KernelOptions(**options), run_watchdog=run_watchdog)

    return load


def plant_a_stall(backend, field="source_tag", value=99):
    """Spoil layer 1's OUT on SM 2, and describe it. By default it waits for a tag that nobody writes."""
    program = backend.executable.program
    queue = program.queues[2]
    task = next(task for task in queue if str(program.stages[task.stage]) == "OUT of layer 1")
    record = program.queue_starts()[2] + queue.index(task)
    backend.executable.buffers["tasks"].view(-1, TASK_WORDS)[record, Task._fields.index(field)] = value
    return program.describe(task)


def steps_run(backend):
    """How many positions of the first layer's cache are written."""
    keys, _ = backend.kv.read(0, torch.arange(256))
    return int(keys.isfinite().all(dim=(1, 2)).sum())


def test_a_deadlock_says_who_waits_for_what(load):
    backend = load()
    task = plant_a_stall(backend)
    with pytest.raises(KernelError) as report:
        backend.logits(START, [5])
    headline, first, *_ = str(report.value).splitlines()
    assert headline.startswith("deadlock")
    assert first.startswith("  SM 2 warp ")
    assert f"(step 0, {task}" in first
    assert "of mailbox attend to carry tag" in first
    assert "and sees 2" in first
    report.match("GATE_UP of layer 1.* mailbox residual 1 to carry tag 2, and sees 1")


def test_a_deadlock_in_a_batch_says_what_a_counter_lacks(load):
    backend = load()
    rows, inputs = [Row(0, [0]), Row(0, [1])], [[5], [6]]
    backend.batch_logits(rows, inputs)
    plant_a_stall(backend, "signal", NONE)
    lack = r"mailbox layers.1.out.counter to reach 4, and sees 3"
    with pytest.raises(KernelError, match=rf"^deadlock.*\n  SM \d warp 0 .*GATE_UP of layer 1.* {lack}"):
        backend.batch_logits(rows, inputs)


def test_the_watchdog_names_the_stalled_task_and_the_backend_recovers(load):
    backend = load(run_watchdog=True, deadline_seconds=0.05)
    expected = list(backend.decode(START, 5, 2, GREEDY))
    table = backend.executable.buffers["tasks"].clone()
    task = plant_a_stall(backend)
    with pytest.raises(KernelError) as report:
        list(backend.decode(START, 5, 2, GREEDY))
    assert str(report.value) == f"the kernel stalled in step 0: {task} on SM 2 gave up waiting"
    backend.executable.buffers["tasks"].copy_(table)
    assert list(backend.decode(START, 5, 2, GREEDY)) == expected


def test_after_a_stall_no_stale_slot_passes_for_a_header_with_an_address(load):
    backend = load(run_watchdog=True, quantization="lossless", deadline_seconds=0.05)
    backend.prefill(START, list(range(200)))
    tasks = backend.executable.buffers["tasks"]
    qkv = [stage.label for stage in backend.program.stages].index("QKV")
    tasks[(tasks[:, Task._fields.index("stage")] == qkv).nonzero()[0], Task._fields.index("source_tag")] = 99
    with pytest.raises(KernelError, match="the kernel stalled in step 0: QKV of layer 0"):
        backend.logits(Row(200, START.pages), [5])


def test_attending_to_unwritten_kv_is_reported(load):
    with pytest.raises(KernelError, match=r"unwritten memory: SM \d warp \d .*ATTEND of layer 0"):
        load().logits(Row(3, START.pages), [5])


def test_a_page_outside_the_pool_is_reported(load):
    with pytest.raises(KernelError, match=r"out-of-bounds access: .*ATTEND of layer 0"):
        load().logits(Row(0, [2**30]), [5])


def test_dropping_a_stream_stops_the_kernel(load):
    backend = load()
    stream = backend.decode(START, 5, 200, GREEDY)
    next(stream)
    stream.close()
    assert 1 <= steps_run(backend) <= 4


def test_an_interrupt_stops_the_kernel_and_leaves_it_usable(load):
    backend = load()
    expected = backend.logits(START, [5])
    # A timer on CPU time, since pytest-timeout has the one on the wall clock.
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            backend.logits(START, [5] * 256)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert steps_run(backend) < 100
    assert torch.equal(backend.logits(START, [5]), expected)


def test_two_backends_of_one_shape_can_interleave(load):
    streams = [load().decode(START, 5, 3, SamplingMetadata(1003, temperature=3.0)) for _ in range(2)]
    first, second = zip(*zip(*streams, strict=True), strict=True)
    assert first == second


@pytest.mark.parametrize("sms", [0, 149])
def test_an_impossible_machine_is_refused(load, sms):
    with pytest.raises(InputError, match=f"1 to 148 SMs, not {sms}"):
        load(num_sms=sms)


@pytest.mark.parametrize(
    ("cxx", "advice"),
    [("", "install g"), ("no-such-compiler", "CXX names no-such"), ('"c++', "not a command")],
)
def test_a_missing_compiler_is_explained(load, monkeypatch, tmp_path, cxx, advice):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(DeviceError, match=advice):
        load()


def test_a_compile_error_quotes_the_compiler(load, tmp_path):
    kernels = shutil.copytree(PACKAGED_KERNELS, tmp_path / "kernels")
    (kernels / "decode/kernel.cu").write_text('#include "decode/absent.cuh"\n')
    with pytest.raises(KernelError, match=r"(?s)cannot compile the kernel.*absent\.cuh"):
        load(kernels=kernels)


@pytest.mark.slow
def test_two_tokens_of_smollm2_are_accurate(smollm2):
    backend = EmulatorBackend(open_checkpoint(smollm2), 1, 64)
    tokens = [504, 3575]
    logits = backend.logits(Row(0, [0]), tokens)
    assert_within_tolerance(logits, smollm2, tokens)
