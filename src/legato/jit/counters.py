"""Counters from which the blocks of a persistent kernel claim their work."""

import ctypes
import functools

import torch
from torch import Tensor

from legato.jit.bindings import call, driver
from legato.jit.launch import entered

_WORDS = 2


def zeroed_counters() -> Tensor | ctypes.c_void_p:
    """Two words for a launch on the current stream, which must leave them zero again.

    Launches on a stream share theirs, which saves clearing them. A graph may be replayed on any stream, so
    a captured launch gets its own.
    """
    if torch.cuda.is_current_stream_capturing():
        return torch.zeros(_WORDS, dtype=torch.int32, device="cuda")
    device = torch.cuda.current_device()
    return _of_stream(device, torch.cuda.current_stream(device).cuda_stream)


@functools.cache
def _of_stream(device: int, stream: int) -> ctypes.c_void_p:
    """Not from torch's allocator: while torch.compile warms up a graph, nothing there may outlive a call."""
    cuda = driver()
    with entered(device):
        address = call(cuda.cuMemAlloc, 4 * _WORDS)
        call(cuda.cuMemsetD32Async, address, 0, _WORDS, stream)
    return ctypes.c_void_p(int(address))
