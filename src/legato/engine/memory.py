"""Decides, before anything is loaded, how long a context and how large a KV pool fit."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import torch

from legato.backends.choice import BackendChoice
from legato.backends.megakernel.memory import buffer_bytes
from legato.backends.quantization import element_bytes, weight_bytes
from legato.checkpoint.checkpoint import Checkpoint
from legato.config import EngineConfig
from legato.engine.cache.pages import pages_for
from legato.engine.cache.sizing import PoolCosts
from legato.errors import DeviceError, InputError
from legato.executor.pools import PoolSizes
from legato.model.build import build_graph
from legato.model.spec import ModelSpec
from legato.plan.abi import PAGE_POSITIONS
from legato.plan.recurrent import slot_bytes

_log = logging.getLogger("legato")

_MAX_WORKSPACE_BYTES = 2 * 10**9  # for prefill's activations and unpacked matrices
_DEFAULT_KV_SHARE = 0.9  # of what the weights and workspace leave; the rest of the process needs some too
_DEFAULT_CPU_KV_BYTES = 2 * 10**9  # unless one context needs more: a computer's memory has other uses
_WAYS_OUT = (
    'the kernel holds weights in less with quantization="fp8" or "int4", and tensor_parallel_size divides '
    "them among GPUs"
)


@dataclass(frozen=True)
class Footprint:
    """A model or a rank's shard, and the memory that its weights take in the form that they are held in."""

    spec: ModelSpec
    weight_bytes: int
    copies: int = 1  # the ranks that share the device
    element_bytes: Mapping[str, float] = field(default_factory=dict)  # by matrix; any other is in bf16
    buffer_bytes: int = 0  # the decode kernel's, on a GPU

    @classmethod
    def of(cls, choice: BackendChoice, checkpoint: Checkpoint) -> Self:
        spec, copies = checkpoint.shard_spec(choice.split), choice.ranks_on_device
        buffers = buffer_bytes(spec) if choice.name == "cuda" else 0
        return cls(spec, weight_bytes(choice, checkpoint), copies, element_bytes(choice, checkpoint), buffers)


def pool_costs(models: Sequence[Footprint], frees_windows: bool = True) -> PoolCosts:
    """Of a model and any draft."""
    own, *others = (build_graph(model.spec).kv_states * model.copies for model in models)
    costs = PoolCosts.of(own, [*chain(*others)]) if frees_windows else PoolCosts.of((), own)
    return costs._replace(slot_bytes=sum(each.copies * slot_bytes(build_graph(each.spec)) for each in models))


class _Budget:
    """The memory that a model and any draft may take, and what weights and workspace leave for KV."""

    def __init__(self, models: Sequence[Footprint], device: torch.device, frees_windows: bool = True) -> None:
        self._spec = models[0].spec
        self._who_needs = "the model needs" if len(models) == 1 else "the model and its draft need"
        self.costs = pool_costs(models, frees_windows)
        models = [model for model in models for _ in range(model.copies)]
        self._weights = sum(model.weight_bytes for model in models)
        self._workspace = sum(
            min(each.weight_bytes, _MAX_WORKSPACE_BYTES) + each.buffer_bytes for each in models
        )
        self.fixed_bytes = self._weights + self._workspace
        free = free_bytes(device)
        self.kv_bytes = free - self.fixed_bytes
        self._bound = f"{device} has {_size(free)} free"

    def limit(self, kv_bytes: int, bound: str) -> None:
        if kv_bytes <= self.kv_bytes:
            self.kv_bytes, self._bound = kv_bytes, bound

    def shortage(self, kv_bytes: int, purpose: str) -> str:
        return (
            f"{self._bound}, and {self._who_needs} {_size(self._weights)} of weights, "
            f"{_size(self._workspace)} to work in and {_size(kv_bytes)} of KV for {purpose}"
        )

    def context(self, max_model_len: int | None, lowered_share: float) -> int:
        limit, costs = self._spec.max_positions, self.costs
        if max_model_len is not None and max_model_len > limit:
            raise InputError(f"max_model_len is {max_model_len:,}, and the model's limit is {limit:,} tokens")
        length = max_model_len or limit
        if (needed := costs.nbytes(costs.least(pages_for(length)))) <= self.kv_bytes:
            return length
        sizes = self.shortage(needed, f"{length:,} tokens")
        if not (pages := costs.longest_context(self.kv_bytes)):
            raise DeviceError(f"not enough memory: {sizes}; {_WAYS_OUT}")
        if max_model_len is not None:
            raise DeviceError(f"not enough memory: {sizes}; max_model_len={pages * PAGE_POSITIONS} fits")
        length = max(1, costs.longest_context(int(self.kv_bytes * lowered_share))) * PAGE_POSITIONS
        _log.warning(f"lowering the context to {length:,} tokens: {sizes}")
        return length


def fit_context(choice: BackendChoice, checkpoint: Checkpoint, max_model_len: int | None) -> int:
    """`max_model_len` if it fits; for None, the model's limit, lowered with a notice if it must be.

    It is for a backend with no engine, where nobody frees a window's pages.
    """
    budget = _Budget([Footprint.of(choice, checkpoint)], torch.device(choice.device), frees_windows=False)
    return budget.context(max_model_len, _DEFAULT_KV_SHARE)


def size_pool(
    models: Sequence[Footprint], config: EngineConfig, device: torch.device
) -> tuple[int, PoolSizes]:
    """The first model's context length and pools, which hold a whole context. A draft has as many `pages`."""
    budget = _Budget(models, device)
    if (nbytes := config.kv_cache_memory_bytes) is not None:
        if nbytes > budget.kv_bytes:
            raise DeviceError(f"not enough memory: {budget.shortage(nbytes, 'kv_cache_memory_bytes')}")
        budget.limit(nbytes, f"kv_cache_memory_bytes allows {_size(nbytes)} of KV")
    elif (share := config.gpu_memory_utilization) is not None:
        allowed = int(share * total_bytes(device))
        budget.limit(allowed - budget.fixed_bytes, f"gpu_memory_utilization={share} allows {_size(allowed)}")
    else:
        context = budget.context(config.max_model_len, _DEFAULT_KV_SHARE)
        nbytes = int(budget.kv_bytes * _DEFAULT_KV_SHARE)
        if device.type == "cpu":
            nbytes = min(nbytes, _DEFAULT_CPU_KV_BYTES)
        return context, budget.costs.within(nbytes, pages_for(context), config.max_num_seqs)
    context = budget.context(config.max_model_len, lowered_share=1)
    return context, budget.costs.within(budget.kv_bytes, pages_for(context))


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_by_torch
    limits = [total_bytes(device)]
    # Linux also tells how much others have left, and a container's limit.
    for path, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable: *(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
    ):
        with suppress(OSError):
            limits += [int(count) * unit for count in re.findall(pattern, Path(path).read_text())]
    return min(limits)


@contextmanager
def explain_out_of_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator and the CUDA runtime raise no error of their own kind.
        told = re.search("can't allocate memory|CUDA error: out of memory", str(error))
        if not (told or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        asked = re.search(r"ried to allocate (\S+ [A-Za-z]+)", str(error))
        detail = f", on asking for {asked[1]}" if asked else ""
        raise DeviceError(
            f"out of memory while {doing}{detail}: free some memory, or lower gpu_memory_utilization"
        ) from error


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
