"""Runs a backend with tracing on and off, and keeps one step in steady state."""

import statistics
import time

from legato.backends.kernel_backend import KernelBackend
from legato.backends.protocol import Backend, Draw, Row
from legato.backends.torch_backend import TorchBackend
from legato.bench.hardware import hardware
from legato.engine import checks
from legato.oracle.trace.reads import bytes_by_op, ceiling_microseconds
from legato.oracle.trace.recorders import KernelRecorder, TorchRecorder
from legato.oracle.trace.timeline import TokenTimes, Trace, Track

# Of a run, by backend. The first step fills the ring and the caches, so it is never the traced one.
STEPS = {"cuda": 64, "torch": 4, "emulator": 2}

_ROUNDS = 3
_RUNS = 2  # timed in each round, for each variant, after one to warm up


def record(backend: Backend, row: Row, *, steps: int | None = None, model: str = "model") -> Trace:
    """Decode `steps` tokens from `row`, several times over, and trace the last.

    The row's pages must cover those steps, whose KV is overwritten. The backend keeps its settings.
    """
    steps = STEPS[backend.name] if steps is None else checks.integer("steps", steps, 2)
    spec, position = backend.program.spec, row.position + steps - 1
    recorder = _recorder(backend)
    ceiling = per_token = None
    try:
        if backend.name == "emulator":
            recorder.switch(True)
            _time_run(backend, row, steps)
            tracks = recorder.tracks()
        else:
            tracks, per_token = _compare_variants(backend, recorder, row, steps)
            ceiling = ceiling_microseconds(backend, position)
    finally:
        recorder.restore()
    return Trace(
        model=model,
        backend=backend.name,
        hardware=hardware(backend.device),
        position=position,
        tracks=tracks,
        op_bytes=bytes_by_op(spec, position),
        ceiling=ceiling,
        per_token=per_token,
    )


def _recorder(backend: Backend) -> KernelRecorder | TorchRecorder:
    if isinstance(backend, KernelBackend):
        return KernelRecorder(backend)
    if isinstance(backend, TorchBackend):
        return TorchRecorder(backend)
    raise TypeError(f"the {backend.name} backend cannot be traced")


def _compare_variants(
    backend: Backend, recorder: KernelRecorder | TorchRecorder, row: Row, steps: int
) -> tuple[list[Track], TokenTimes]:
    """The variants take turns, so that heat or a busy spell slows both alike."""
    times: dict[bool, list[float]] = {True: [], False: []}
    recordings = []
    for _ in range(_ROUNDS):
        for tracing, own_times in times.items():
            recorder.switch(tracing)
            _time_run(backend, row, steps)
            own_times += [_time_run(backend, row, steps) for _ in range(_RUNS)]
            if tracing:
                recordings.append(recorder.tracks())
    # Any one step may have been disturbed, so keep the one of median length.
    recordings.sort(key=lambda tracks: max(track[-1].end for track in tracks))
    return recordings[_ROUNDS // 2], TokenTimes(*map(statistics.median, times.values()))


def _time_run(backend: Backend, row: Row, steps: int) -> float:
    """Microseconds per token, from the first token's arrival to the last's."""
    tokens = backend.decode(row, 0, steps, Draw(backend.program.spec.vocab))
    arrivals = [time.perf_counter() for _ in tokens]
    return 1e6 * (arrivals[-1] - arrivals[0]) / (steps - 1)
