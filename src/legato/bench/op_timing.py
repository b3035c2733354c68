"""How an op and its peer are checked against each other, and then timed on the GPU."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from legato.bench.report import Seconds
from legato.errors import KernelError

_FLUSH_BYTES = 512 << 20  # clearing them empties L2
_FLUSHES = (1, 4, 16, 64, 256)  # before each run, to keep the GPU busy while the host queues it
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
    """GPU time from a cold L2, with none of the host's.

    All runners get the same flushes, and few: a GPU that rests between runs has higher clocks than at work.
    """
    for flushes in _FLUSHES:
        if samples := _in_turns(runners, repeats, flushes):
            return {name: statistics.median(seconds) for name, seconds in samples.items()}
    raise KernelError(f"the host is too slow, or waits for the GPU, to time {' and '.join(runners)}")


def _in_turns(
    runners: Mapping[str, Callable[[], object]], repeats: int, flushes: int
) -> dict[str, list[float]] | None:
    """The order rotates, so all meet the same clocks. None if the GPU began a run that was not all queued."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    names = list(runners)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    for turn in range(1 + repeats):  # the first warms up
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            for _ in range(flushes):
                flush.zero_()
            start.record()
            runners[name]()
            end.record()
            if turn and start.query():  # type: ignore[no-untyped-call]
                return None
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) / 1e3 for start, end in events[name][1:]] for name in names}
