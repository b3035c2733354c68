"""The bytes that each op must read, and the least time that reading them takes."""

import math
import time
from collections import Counter

import torch

from legato.backends.kernel_backend import KernelBackend
from legato.backends.protocol import Backend
from legato.bench.ceiling import ceiling_seconds
from legato.bench.traffic import step_kv_bytes, step_weight_bytes
from legato.checkpoint.spec import ModelSpec
from legato.plan.abi import Op

_READERS = {
    **dict.fromkeys(("mixer_norm", "q", "k", "v"), Op.QKV),
    **dict.fromkeys(("q_norm", "k_norm"), Op.ATTEND),
    "out": Op.OUT,
    **dict.fromkeys(("mlp_norm", "gate", "up"), Op.GATE_UP),
    "down": Op.DOWN,
    **dict.fromkeys(("final_norm", "head", "embedding"), Op.HEAD),
}
_LARGEST_PLAIN_READ = 1 << 30  # far beyond any cache
_PLAIN_READS = 5


def bytes_by_op(spec: ModelSpec, position: int) -> dict[Op, int]:
    """They add up to the bytes that `legato bench` counts for a step."""
    read = Counter({Op.ATTEND: _kv_bytes(spec, position)})
    for name, shape in spec.tensor_shapes().items():
        if name != "embedding" or spec.tied_head:
            reader = _READERS[name.rpartition(".")[2].removesuffix("_bias")]
            read[reader] += torch.bfloat16.itemsize * math.prod(shape)
    return dict(read)


def ceiling_microseconds(backend: Backend, position: int) -> float:
    """Measures a plain read of one step's bytes on the backend's device."""
    spec = backend.program.spec
    weight_bytes, kv_bytes = step_weight_bytes(spec), _kv_bytes(spec, position)
    if isinstance(backend, KernelBackend):
        with torch.cuda.device(backend.device):
            return 1e6 * ceiling_seconds(backend.weights.tiles, weight_bytes, kv_bytes)
    return 1e6 * _torch_read_seconds(weight_bytes + kv_bytes, backend.device)


def _kv_bytes(spec: ModelSpec, position: int) -> int:
    return step_kv_bytes(spec, range(position, position + 1))


def _torch_read_seconds(nbytes: int, device: torch.device) -> float:
    buffer = torch.ones(min(nbytes, _LARGEST_PLAIN_READ) // torch.float32.itemsize, device=device)
    fastest = math.inf
    for _ in range(_PLAIN_READS):
        start = time.perf_counter()
        buffer.sum().item()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest * nbytes / buffer.nbytes
