"""Switches tracing on and off in each kind of backend, and collects the last step that it ran."""

import time
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from legato.backends.kernel_backend import KernelBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.torch_backend import TorchBackend
from legato.oracle.trace.stamps import read_tracks
from legato.oracle.trace.timeline import Span, Track
from legato.plan.abi import Op, Task


class KernelRecorder:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._earlier_options = backend.options

    def switch(self, tracing: bool) -> None:
        self._configure(replace(self._earlier_options, trace=tracing, record_routes=True))

    def restore(self) -> None:
        self._configure(self._earlier_options)

    def tracks(self) -> list[Track]:
        variant = self._backend.variant
        stamps, clocks = (variant.buffers[name].cpu().numpy() for name in ("trace", "trace_clocks"))
        return read_tracks(variant.program.queues, stamps, clocks)

    def experts_used(self) -> dict[int, int]:
        routes = self._backend.routes
        last_step = [] if routes is None else routes[-1].flatten(1).tolist()
        return {layer: len(set(experts)) for layer, experts in enumerate(last_step) if experts[0] >= 0}

    def _configure(self, options: KernelOptions) -> None:
        if self._backend.options != options:
            self._backend.configure(options)


class TorchRecorder:
    """Torch runs one task at a time, so each starts when the one before it ends.

    It also runs a batch row by row. A task's span then joins its times in all the rows.
    """

    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self._backend = backend
        self._rows = rows
        self._routes: defaultdict[int, deque[list[int]]] = defaultdict(lambda: deque(maxlen=rows))
        self._earlier_observer = backend.observer
        self._on_gpu = backend.device.type == "cuda"
        self._ends: list[tuple[Task, float, bool]] = []  # each task, when it ended, and whether it was idle

    def switch(self, tracing: bool) -> None:
        self._backend.observer = self._observe if tracing else None

    def restore(self) -> None:
        self._backend.observer = self._earlier_observer

    def tracks(self) -> list[Track]:
        """The step before the last must have been traced too: its end is the last one's start."""
        tasks = self._backend.program.queue_starts()[-1]
        moments = [seconds for _, seconds, _ in self._ends[-tasks * self._rows - 1 :]]
        ends = 1e6 * np.diff(moments).reshape(self._rows, tasks).sum(axis=0).cumsum()
        by_op: dict[Op, Track] = {}
        start = 0.0
        for (task, _, idle), end in zip(self._ends[-tasks:], ends.tolist(), strict=True):
            if not idle:
                by_op.setdefault(task.op, []).append(Span(task, start, start, 0.0, end))
            start = end
        return list(by_op.values())

    def experts_used(self) -> dict[int, int]:
        return {layer: len(set().union(*by_row)) for layer, by_row in self._routes.items()}

    def _observe(self, task: Task, produced: Tensor | None) -> None:
        if task.op is Op.ROUTE and produced is not None:
            self._routes[task.layer].append(produced.tolist())
        if self._on_gpu:
            torch.cuda.synchronize(self._backend.device)
        self._ends.append((task, time.perf_counter(), produced is None and task.op is not Op.SAMPLE))
