"""Switches tracing on and off in each kind of backend, and collects the last step that it ran."""

import time
from dataclasses import replace

import torch
from torch import Tensor

from legato.backends.kernel_backend import KernelBackend
from legato.backends.torch_backend import TorchBackend
from legato.oracle.trace.stamps import read_tracks
from legato.oracle.trace.timeline import Span, Track
from legato.plan.abi import Op, Task


class KernelRecorder:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._was_tracing = backend.options.trace

    def switch(self, tracing: bool) -> None:
        if self._backend.options.trace != tracing:
            self._backend.configure(replace(self._backend.options, trace=tracing))

    def restore(self) -> None:
        self.switch(self._was_tracing)

    def tracks(self) -> list[Track]:
        stamps, clocks = (self._backend.buffers[name].cpu().numpy() for name in ("trace", "trace_clocks"))
        return read_tracks(self._backend.program.queues, stamps, clocks)


class TorchRecorder:
    """Torch runs one task at a time, so each starts when the one before it ends."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend = backend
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
        _, origin, _ = self._ends[-tasks - 1]
        by_op: dict[Op, Track] = {}
        start = 0.0
        for task, seconds, idle in self._ends[-tasks:]:
            end = 1e6 * (seconds - origin)
            if not idle:
                by_op.setdefault(task.op, []).append(Span(task, start, start, 0.0, end))
            start = end
        return list(by_op.values())

    def _observe(self, task: Task, produced: Tensor | None) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._backend.device)
        self._ends.append((task, time.perf_counter(), produced is None and task.op is not Op.SAMPLE))
