"""Decides, before anything is loaded, how long a context fits."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from legato.checkpoint.spec import ModelSpec
from legato.engine.pages import pages_for
from legato.errors import DeviceError, InputError
from legato.ops.kv_cache import KvCache
from legato.plan.abi import PAGE_POSITIONS
from legato.plan.layout import WeightLayout

_log = logging.getLogger("legato")

_MAX_WORKSPACE_BYTES = 2 * 10**9  # for prefill's activations and unpacked matrices
_LOWERED_KV_SHARE = 0.9  # a context that Legato chooses leaves some memory to the rest of the process


def fit_context(spec: ModelSpec, max_model_len: int | None, device: torch.device) -> int:
    """`max_model_len` if it fits; for None, the model's limit, lowered with a notice if it must be."""
    if max_model_len is not None and max_model_len > spec.max_positions:
        raise InputError(
            f"max_model_len is {max_model_len:,}, and the model's limit is {spec.max_positions:,} tokens"
        )
    length = max_model_len or spec.max_positions
    free, weights, page = free_bytes(device), WeightLayout(spec).nbytes, KvCache.page_bytes(spec)
    workspace = min(weights, _MAX_WORKSPACE_BYTES)
    spare_pages = (free - weights - workspace) // page
    if pages_for(length) <= spare_pages:
        return length
    sizes = (
        f"{device} has {_size(free)} free, and the model needs {_size(weights)} of weights, "
        f"{_size(workspace)} to work in and {_size(pages_for(length) * page)} of KV for {length:,} tokens"
    )
    if spare_pages < 1:
        raise DeviceError(f"not enough memory: {sizes}")
    if max_model_len is not None:
        raise DeviceError(f"not enough memory: {sizes}; max_model_len={spare_pages * PAGE_POSITIONS} fits")
    length = max(1, int(spare_pages * _LOWERED_KV_SHARE)) * PAGE_POSITIONS
    _log.warning(f"lowering the context to {length:,} tokens: {sizes}")
    return length


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_by_torch
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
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
            f"out of memory while {doing}{detail}: free some memory or lower max_model_len"
        ) from error


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
