"""What the kernel costs apart from its running time: compiling, and memory."""

import gc

import torch

from legato.backends.cuda import CudaBackend
from legato.bench.report import KernelCosts
from legato.bench.traffic import stored_weight_bytes
from legato.jit.compiler import compile_kernel
from legato.jit.header import DECODE_ENTRY, decode_header


def release_memory(device: torch.device) -> int:
    """Give back what has been dropped, and count the peak afresh. Returns what torch still has on a GPU."""
    gc.collect()
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_reserved(device)


def kernel_costs(backend: CudaBackend) -> KernelCosts:
    """Call it after the backend has done its work, and before anything else takes GPU memory."""
    cubin = compile_kernel(DECODE_ENTRY, decode_header(backend.program))
    weights_and_kv = stored_weight_bytes(backend.program.spec) + backend.kv.data.nbytes
    return KernelCosts(cubin.compile_seconds, cubin.seconds, _peak_bytes(backend.device) - weights_and_kv)


def _peak_bytes(device: torch.device) -> int:
    """The driver's count, which includes the context, libraries and code, plus what torch has given back."""
    free, total = torch.cuda.mem_get_info(device)
    return total - free + torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
