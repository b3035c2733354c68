"""How an op and its peer are checked against each other, and then timed on the GPU."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from legato.bench.report import Seconds
from legato.errors import KernelError

_FLUSH_BYTES = 512 << 20  # clearing them empties L2
_FLUSHES = 12  # which last until the host has queued a whole backward pass, so that its time does not count
_STEPS = 16  # in one timing of a CUDA graph
_AGREEMENT = 0.02  # of two bf16 results, relative to their norm


def require_agreement(found: Tensor, expected: Tensor, case: str) -> None:
    error = (found - expected).norm() / expected.norm()
    if not error < _AGREEMENT:
        raise KernelError(f"{case} differs from its peer by {error:.1%}")


def replayed_seconds(launches: Sequence[Callable[[], object]], repeats: int) -> Seconds:
    """GPU time of all the launches, as one CUDA graph."""
    for launch in launches:  # a library sets itself up at its first call, which a graph cannot hold
        launch()
    with torch.cuda.graph(step := torch.cuda.CUDAGraph()):
        for launch in launches:
            launch()
    samples = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        step.replay()  # untimed: it keeps the GPU busy while the rest are queued
        start.record()
        for _ in range(_STEPS):
            step.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / _STEPS)
    return Seconds.of(samples)


def median_seconds(runners: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """GPU time from a cold L2. Runners take turns in a rotating order, so they meet the same clocks."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    names = list(runners)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    for turn in range(1 + repeats):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            for _ in range(_FLUSHES):
                flush.zero_()
            start.record()
            runners[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in events[name][1:]) / 1e3 for name in names}
