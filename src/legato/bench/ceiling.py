"""The read ceiling: how long the GPU takes to stream a step's bytes and do nothing with them."""

import ctypes
import statistics

import torch
from torch import Tensor

from legato.jit.compiler import compile_kernel
from legato.jit.launch import Kernel

READ_ENTRY = "bench/read.cu"
NEEDLE = 0x5EED5EED

_VECTOR_BYTES = 16
_SHAPES = ((32, 512), (4, 512), (256, 256))  # blocks for each SM, and threads; the fastest counts
_READS = 8  # back to back in one timing
_TIMINGS = 3


class StreamingRead:
    """Reads two buffers on the current GPU, in one launch. It sets `found` if a thread meets NEEDLE."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.found = torch.zeros(1, dtype=torch.int32, device=first.device)
        self._kernel = Kernel(compile_kernel(READ_ENTRY, ""), "read_all")
        self._sms = torch.cuda.get_device_properties(first.device).multi_processor_count
        first_count, second_count = (ctypes.c_uint64(t.nbytes // _VECTOR_BYTES) for t in (first, second))
        self._arguments = (first, first_count, second, second_count, ctypes.c_uint32(NEEDLE), self.found)

    def launch(self, blocks_per_sm: int, threads: int) -> None:
        self._kernel.launch(blocks_per_sm * self._sms, threads, *self._arguments)

    def seconds(self, blocks_per_sm: int, threads: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self.launch(blocks_per_sm, threads)  # untimed: it keeps the GPU busy while the rest are queued
        start.record()
        for _ in range(_READS):
            self.launch(blocks_per_sm, threads)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _READS


def ceiling_seconds(weights: Tensor, weight_bytes: int, kv_bytes: int) -> float:
    """The time to read that many bytes: of the loaded `weights`, and for the KV, of a random buffer.

    The KV pool itself will not do, as much of it is unwritten and zeros can read faster than real data.
    """
    loaded = weights.view(torch.uint8)[: weight_bytes - weight_bytes % _VECTOR_BYTES]
    rest = torch.empty(weight_bytes + kv_bytes - loaded.nbytes, dtype=torch.uint8, device=weights.device)
    read = StreamingRead(loaded, rest.random_())
    return min(statistics.median(read.seconds(*shape) for _ in range(_TIMINGS)) for shape in _SHAPES)
