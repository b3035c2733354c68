"""What a model costs apart from its running time: compiling, and memory."""

import gc
import math

import torch

from legato.backends.cuda import CudaBackend
from legato.backends.megakernel.backend import KernelBackend
from legato.backends.protocol import Backend
from legato.bench.report import HeldWeights, KernelCosts
from legato.model.cost import BF16_BYTES, parameter_count
from legato.weights.codecs import BF16
from legato.weights.codecs.lossless import LOSSLESS


def release_memory(device: torch.device) -> int:
    """Give back what has been dropped, and count the peak afresh. Returns what torch still has on a GPU."""
    gc.collect()
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_reserved(device)


def held_weights(backend: Backend, quantization: str, ranks: int = 1) -> HeldWeights:
    """Those of so many `ranks`, taking each to pack as the first does."""
    bf16_bytes = ranks * BF16_BYTES * parameter_count(backend.graph)
    if not isinstance(backend, KernelBackend):
        return HeldWeights(quantization, bf16_bytes, bf16_bytes)
    weights = backend.weights
    held = HeldWeights(quantization, ranks * weights.nbytes, bf16_bytes)
    if len(weights.codecs) > 1:
        held.bf16_matrices = [name for name, own in weights.packed.items() if own.codec is BF16]
    if lossless := [own for own in weights.packed.values() if own.codec is LOSSLESS]:
        shapes = backend.graph.shapes
        count = sum(math.prod(shapes[name]) for own in lossless for name in own.matrix.parts)
        held.escape_rate = sum(own.counts["escapes"] for own in lossless) / count
        held.extended_tiles = sum(own.counts["extended_tiles"] for own in lossless)
    return held


def kernel_costs(backend: CudaBackend, ranks: int = 1) -> KernelCosts:
    """Call it after the backend has done its work, and before anything else takes GPU memory."""
    cubin = backend.build.compile()
    pools = ranks * (backend.kv.data.nbytes + backend.executor.recurrent.data.nbytes)
    extra = _peak_bytes(backend.device) - ranks * backend.weights.nbytes - pools
    return KernelCosts(cubin.compile_seconds, cubin.seconds, extra, pools)


def _peak_bytes(device: torch.device) -> int:
    """The driver's count, which includes the context, libraries and code, plus what torch has given back."""
    free, total = torch.cuda.mem_get_info(device)
    return total - free + torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
