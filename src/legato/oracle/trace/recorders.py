"""Switches tracing on and off in each kind of backend, and collects the last step that its ranks ran."""

import time
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from legato.backends.kernel_backend import KernelBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.ranks.group import mirrored
from legato.backends.torch_backend import TorchBackend
from legato.oracle.trace.clocks import align_ranks
from legato.oracle.trace.stamps import read_tracks
from legato.oracle.trace.timeline import Span, Track
from legato.plan.abi import SUMS, Op, Task


class KernelRecorder:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._earlier_options = backend.options

    def switch(self, tracing: bool) -> None:
        self._configure(replace(self._earlier_options, trace=tracing, record_routes=True))

    def restore(self) -> None:
        self._configure(self._earlier_options)

    def tracks(self) -> list[Track]:
        group, queues = self._backend.group, self._backend.variant.program.queues
        ranks = _stamps_and_clocks(self._backend)
        if group.size > 1 and not group.in_one_launch:
            return align_ranks([read_tracks(queues, *own) for own in ranks])
        return read_tracks(queues * group.size, *map(np.concatenate, zip(*ranks, strict=True)))

    def chosen_experts(self) -> dict[int, set[int]]:
        routes = self._backend.routes
        last_step = [] if routes is None else routes[-1].flatten(1).tolist()
        return {layer: set(experts) for layer, experts in enumerate(last_step) if experts[0] >= 0}

    def _configure(self, options: KernelOptions) -> None:
        if self._backend.options != options:
            self._backend.configure(options)


@mirrored
def _stamps_and_clocks(backend: KernelBackend) -> list[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    stamps, clocks = (backend.variant.buffers[name].cpu() for name in ("trace", "trace_clocks"))
    ranks = backend.group.collect((stamps, clocks), tuple[Tensor, Tensor])
    return [(stamps.numpy(), clocks.numpy()) for stamps, clocks in ranks]


class TorchRecorder:
    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self._backend = backend
        self._rows = rows
        self._earlier_observer = backend.observer

    def switch(self, tracing: bool) -> None:
        if stopwatch := _switch_stopwatches(self._backend, tracing, self._rows):
            self._routes = stopwatch.routes

    def restore(self) -> None:
        self.switch(False)
        self._backend.observer = self._earlier_observer

    def tracks(self) -> list[Track]:
        ranks = _read_stopwatches(self._backend)
        return ranks[0] if len(ranks) == 1 else align_ranks(ranks)

    def chosen_experts(self) -> dict[int, set[int]]:
        return {layer: set().union(*by_row) for layer, by_row in self._routes.items()}


class _Stopwatch:
    """Torch runs one task at a time, so each starts when the one before it ends.

    It also runs a batch row by row. A task's span then joins its times in all the rows.
    """

    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self.routes: defaultdict[int, deque[list[int]]] = defaultdict(lambda: deque(maxlen=rows))
        self._device, self._rows = backend.device, rows
        self._tasks = backend.program.queue_starts()[-1]
        self._ends: list[tuple[Task, float, bool]] = []  # each task, when it ended, and whether it was idle

    def __call__(self, task: Task, produced: Tensor | None) -> None:
        if task.op is Op.ROUTE and produced is not None:
            self.routes[task.layer].append(produced.tolist())
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._ends.append((task, time.perf_counter(), produced is None and task.op is not Op.SAMPLE))

    def tracks(self) -> list[Track]:
        """The step before the last must have been traced too: its end is the last one's start."""
        moments = [seconds for _, seconds, _ in self._ends[-self._tasks * self._rows - 1 :]]
        ends = 1e6 * np.diff(moments).reshape(self._rows, self._tasks).sum(axis=0).cumsum()
        by_op: dict[Op, Track] = {}
        start = 0.0
        for (task, _, idle), end in zip(self._ends[-self._tasks :], ends.tolist(), strict=True):
            if not idle:
                ready = end if task.op in SUMS else start  # a sum is all but wholly its collective
                by_op.setdefault(task.op, []).append(Span(task, start, ready, 0.0, end))
            start = end
        return list(by_op.values())


@mirrored
def _switch_stopwatches(backend: TorchBackend, running: bool, rows: int) -> _Stopwatch | None:
    backend.observer = stopwatch = _Stopwatch(backend, rows) if running else None
    return stopwatch


@mirrored
def _read_stopwatches(backend: TorchBackend) -> list[list[Track]]:
    assert isinstance(backend.observer, _Stopwatch)
    return backend.group.collect(backend.observer.tracks(), list[Track])
