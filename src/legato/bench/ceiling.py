"""The read ceiling: how long the GPU takes to stream a step's bytes and do nothing with them."""

import ctypes
import statistics

import torch
from torch import Tensor

from legato.errors import DeviceError
from legato.jit.build import Build
from legato.jit.launch import Kernel

NEEDLE = 0x5EED5EED

_VECTOR_BYTES = 16
_SHAPES = ((32, 512), (4, 512), (256, 256))  # blocks for each SM, and threads; the fastest counts
_READS = 4  # back to back in one timing
_TIMINGS = 3
_FREE_FRACTION = 0.8
_FEWEST_BYTES = 10**9  # that may stand for more: twenty times the L2 cache


class ReadBuild(Build):
    entry = "bench/read.cu"


class StreamingRead:
    """Reads two buffers on the current GPU, in one launch. It sets `found` if a thread meets NEEDLE."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.found = torch.zeros(1, dtype=torch.int32, device=first.device)
        self._kernel = Kernel(ReadBuild(), "read_all", first.device)
        first_count, second_count = (ctypes.c_uint64(t.nbytes // _VECTOR_BYTES) for t in (first, second))
        self._arguments = (first, first_count, second, second_count, ctypes.c_uint32(NEEDLE), self.found)

    def launch(self, blocks_per_sm: int, threads: int) -> None:
        self._kernel.launch(blocks_per_sm * self._kernel.sms, threads, *self._arguments)

    def seconds(self, blocks_per_sm: int, threads: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self.launch(blocks_per_sm, threads)  # untimed: it keeps the GPU busy while the rest are queued
        start.record()
        for _ in range(_READS):
            self.launch(blocks_per_sm, threads)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _READS


def ceiling_seconds(device: torch.device, weight_bytes: int, kv_bytes: int) -> float:
    """The time to read that many random bytes, as zeros can read faster. `device` is the current GPU.

    If they do not fit beside the model, it reads as many as do, and scales the time.
    """
    torch.cuda.empty_cache()  # what prefill has left is in pieces too small to be of use
    fraction = fraction_that_fits(weight_bytes + kv_bytes, torch.cuda.mem_get_info(device)[0])
    sizes = (round(fraction * nbytes) for nbytes in (weight_bytes, kv_bytes))
    read = StreamingRead(*(torch.empty(size, dtype=torch.uint8, device=device).random_() for size in sizes))
    fastest = min(statistics.median(read.seconds(*shape) for _ in range(_TIMINGS)) for shape in _SHAPES)
    return fastest / fraction


def fraction_that_fits(nbytes: int, free: int) -> float:
    room, needed = _FREE_FRACTION * free, min(nbytes, _FEWEST_BYTES)
    if room < needed:
        raise DeviceError(
            f"timing a plain read takes {needed / _FREE_FRACTION / 1e9:.2f} GB of GPU memory, "
            f"and {free / 1e9:.2f} GB is free"
        )
    return min(room / nbytes, 1)
