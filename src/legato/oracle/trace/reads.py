"""The bytes that each op must read, and the least time that reading them takes."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from legato.backends.kernel_backend import KernelBackend
from legato.backends.protocol import Backend
from legato.backends.ranks.group import mirrored
from legato.bench.ceiling import ceiling_seconds
from legato.bench.traffic import packed_matrices, step_kv_bytes, tensor_bytes
from legato.checkpoint.spec import ModelSpec
from legato.plan.abi import Op
from legato.weights.packed import Packed

_READERS = {
    **dict.fromkeys(("mixer_norm", "q", "k", "v"), Op.QKV),
    **dict.fromkeys(("q_norm", "k_norm"), Op.ATTEND),
    "out": Op.OUT,
    **dict.fromkeys(("mlp_norm", "gate", "up"), Op.GATE_UP),
    "router": Op.ROUTER,
    "down": Op.DOWN,
    **dict.fromkeys(("final_norm", "head", "embedding"), Op.HEAD),
}
_EXPERT_READERS = {Op.GATE_UP: Op.EXPERT_GATE_UP, Op.DOWN: Op.EXPERT_DOWN}
_LARGEST_PLAIN_READ = 1 << 30  # far beyond any cache
_PLAIN_READS = 5


def bytes_by_op(
    spec: ModelSpec, positions: Sequence[int], experts_used: Mapping[int, int], packed: Iterable[Packed] = ()
) -> dict[Op, int]:
    """Of a step with a row at each of `positions`. `experts_used` is how many any row chose, by layer."""
    read: defaultdict[Op, float] = defaultdict(float)
    read[Op.ATTEND] = sum(step_kv_bytes(spec, range(at, at + 1)) for at in positions)
    for name, nbytes in tensor_bytes(spec, packed).items():
        *place, role = name.removesuffix("_bias").split(".")
        reader = _READERS[role]
        if place and int(place[1]) in experts_used:
            reader = _EXPERT_READERS.get(reader, reader)
        # Experts are all of one size, so the first few stand for the chosen.
        unchosen = "experts" in place and int(place[3]) >= experts_used[int(place[1])]
        if not unchosen and (name != "embedding" or spec.tied_head):
            read[reader] += nbytes
    return {op: round(nbytes) for op, nbytes in read.items()}


@mirrored
def bytes_by_rank(
    backend: Backend, positions: Sequence[int], chosen: Mapping[int, set[int]]
) -> list[dict[Op, int]]:
    """`chosen` has the experts that any row chose, by layer."""
    spec, used = backend.program.spec, {layer: len(experts) for layer, experts in chosen.items()}
    if spec.experts and spec.experts.holders > 1:
        held, rank = spec.experts.held, backend.group.rank
        used = {layer: sum(each // held == rank for each in experts) for layer, experts in chosen.items()}
    return backend.group.collect(bytes_by_op(spec, positions, used, packed_matrices(backend)), dict[Op, int])


def of_all_ranks(ranks: Iterable[Mapping[Op, int]]) -> dict[Op, int]:
    return dict(sum(map(Counter, ranks), Counter[Op]()))


def ceiling_microseconds(backend: Backend, ranks: Sequence[Mapping[Op, int]]) -> float:
    """Measures a plain read of one step's bytes. Processes each read their own, at the same time."""
    if backend.group.in_one_launch:
        return _read_microseconds(backend, of_all_ranks(ranks))
    return _slowest_read(backend, ranks)


@mirrored
def _slowest_read(backend: Backend, ranks: Sequence[Mapping[Op, int]]) -> float:
    return max(backend.group.collect(_read_microseconds(backend, ranks[backend.group.rank])))


def _read_microseconds(backend: Backend, op_bytes: Mapping[Op, int]) -> float:
    total, kv_bytes = sum(op_bytes.values()), op_bytes[Op.ATTEND]
    if isinstance(backend, KernelBackend):
        with torch.cuda.device(backend.device):
            return 1e6 * ceiling_seconds(backend.device, total - kv_bytes, kv_bytes)
    return 1e6 * _torch_read_seconds(total, backend.device)


def _torch_read_seconds(nbytes: int, device: torch.device) -> float:
    buffer = torch.ones(min(nbytes, _LARGEST_PLAIN_READ) // torch.float32.itemsize, device=device)
    fastest = math.inf
    for _ in range(_PLAIN_READS):
        start = time.perf_counter()
        buffer.sum().item()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest * nbytes / buffer.nbytes
