"""Switches tracing on and off in each kind of backend, and collects the last step that its ranks ran."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.backend import KernelBackend
from legato.backends.torch_backend import TorchBackend
from legato.distributed.group import mirrored
from legato.model.graph import Node
from legato.oracle.trace.clocks import align_ranks
from legato.oracle.trace.stamps import read_tracks
from legato.oracle.trace.timeline import Span, Task, Track


class KernelRecorder:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._earlier_options = backend.options

    def switch(self, tracing: bool) -> None:
        self._configure(replace(self._earlier_options, trace=tracing))

    def restore(self) -> None:
        self._configure(self._earlier_options)

    def tracks(self) -> list[Track]:
        group, program = self._backend.group, self._backend.executable.program
        ranks = _stamps_and_clocks(self._backend)
        if group.size > 1 and not group.in_one_launch:
            return align_ranks([read_tracks(program, *own) for own in ranks])
        return read_tracks(program, *map(np.concatenate, zip(*ranks, strict=True)))

    def _configure(self, options: KernelOptions) -> None:
        if self._backend.options != options:
            self._backend.configure(options)


@mirrored
def _stamps_and_clocks(backend: KernelBackend) -> list[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    stamps, clocks = (backend.executable.buffers[name].cpu() for name in ("trace", "trace_clocks"))
    ranks = backend.group.collect((stamps, clocks), tuple[Tensor, Tensor])
    return [(stamps.numpy(), clocks.numpy()) for stamps, clocks in ranks]


class TorchRecorder:
    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self._backend = backend
        self._rows = rows
        self._earlier = backend.executor.observer

    def switch(self, tracing: bool) -> None:
        _switch_stopwatches(self._backend, tracing, self._rows)

    def restore(self) -> None:
        self.switch(False)
        self._backend.executor.observer = self._earlier

    def tracks(self) -> list[Track]:
        ranks = _read_stopwatches(self._backend)
        return ranks[0] if len(ranks) == 1 else align_ranks(ranks)


class _Stopwatch:
    """Torch runs one node at a time, so each starts when the one before it ends.

    It also runs a batch row by row. A node's span then joins its times in all the rows.
    """

    def __init__(self, backend: TorchBackend, rows: int) -> None:
        self._device, self._rows = backend.device, rows
        self._stages: dict[tuple[str, str], int] = {}  # the layer of each node and label, in their order
        self._ends: list[float] = []

    def __call__(self, node: Node[Any], label: str, output: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._stages[node.name, label] = node.layer
        self._ends.append(time.perf_counter())

    def tracks(self) -> list[Track]:
        """The step before the last must have been traced too: its end is the last one's start."""
        moments = self._ends[-len(self._stages) * self._rows - 1 :]
        ends = (1e6 * np.diff(moments).reshape(self._rows, -1).sum(axis=0).cumsum()).tolist()
        by_label: dict[str, Track] = {}
        for index, ((_, label), layer) in enumerate(self._stages.items()):
            task = Task(index, label, layer, f"{label} of layer {layer}")
            start = ends[index - 1] if index else 0.0
            ready = ends[index] if task.is_sum else start  # a sum is all but wholly its collective
            by_label.setdefault(label, []).append(Span(task, start, ready, 0.0, ends[index]))
        return list(by_label.values())


@mirrored
def _switch_stopwatches(backend: TorchBackend, running: bool, rows: int) -> None:
    backend.executor.observer = _Stopwatch(backend, rows) if running else None


@mirrored
def _read_stopwatches(backend: TorchBackend) -> list[list[Track]]:
    assert isinstance(backend.executor.observer, _Stopwatch)
    return backend.group.collect(backend.executor.observer.tracks(), list[Track])
