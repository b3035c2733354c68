"""CudaExecutor on the CPU, with the real sources of kernels/prefill built for the host."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F

from legato.executor.arithmetic import gated
from legato.executor.build import PrefillBuild
from legato.executor.cuda import CudaExecutor
from legato.executor.kernels import THREADS
from legato.executor.layers import attention, linear
from legato.executor.layers.experts import expert_linear
from legato.executor.staging import SEGMENT_WORDS
from legato.ops.attention_kernel import Window
from legato.ops.attention_torch import attend_plain
from legato.ops.kv_cache import page_slots, read_pages

FLAGS = ["-std=c++20", "-O1", "-I.", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]


def multiply(inputs, packed, bias, activation, dtype, early):
    """In float64, so that a row's bits are the same in any chunk, as the kernel's are."""
    outputs = F.linear(inputs.double(), packed.unpack().double(), None if bias is None else bias.double())
    return (gated(outputs, activation) if activation else outputs).to(dtype)


def attend_chunk(q, kv, chunk, scale, window, sinks, capacity, kv_scales):
    outputs = torch.zeros(q.shape, dtype=torch.bfloat16)
    segments = chunk[2 : 2 + chunk[1] * SEGMENT_WORDS].view(-1, SEGMENT_WORDS).tolist()
    for first, count, start, table, *_, window_table in segments:
        pages = chunk[window_table if window else table :].tolist()
        oldest = max(0, start + 1 - window) // 128 * 128 if window else 0  # the kernel reads whole blocks
        keys, values = read_pages(kv, page_slots(pages, start + count)[oldest:])
        if kv_scales is not None:
            keys, values = keys.float(), values.float() * kv_scales.view(-1, 2)[:, 1:]
        rows, lse = slice(first, first + count), torch.empty(1, q.shape[1], count)
        seen = Window((window or 0) - 1, 0)
        attended = attend_plain(q[None, rows].float(), keys[None], values[None], scale, seen, lse)[0]
        outputs[rows] = attended if sinks is None else attended * (lse[0].T - sinks).sigmoid()[..., None]
    return outputs


def mix_tiles(inputs, experts, weights, gate_up, down, variant, live_tokens, biases=(None, None)):
    def by_expert(rows, packed, bias):
        matrices = packed.unpack().unflatten(0, (packed.matrix.experts, -1))
        return expert_linear(rows, matrices, experts).float() + (bias[experts] if variant.biased else 0)

    rows = inputs[:, None].expand(-1, experts.shape[1], -1)
    hidden = gated(by_expert(rows, gate_up, biases[0]), variant.activation).bfloat16()
    outputs = (by_expert(hidden, down, biases[1]) * weights[..., None]).sum(1).bfloat16()
    outputs[int(live_tokens[0]) :] = 0
    return outputs


@contextmanager
def torch_for_wgmma():
    """Only a GPU can run those kernels."""
    with (
        patch.multiple(linear, multiply=multiply, mix_tiles=mix_tiles),
        patch.object(attention, "attend_chunk", attend_chunk),
    ):
        yield


class HostExecutor(CudaExecutor):
    _is_graphed = False

    def _load_kernels(self, kernels):
        return partial(HostKernel, build(tuple(kernels.sources().items())))

    def _run(self, *arguments):
        with torch_for_wgmma():
            return super()._run(*arguments)

    def logits(self, residuals):
        with torch_for_wgmma():
            return super().logits(residuals)


class HostKernel:
    def __init__(self, library, name):
        self.library, self.name = library, name

    def launch(self, grid, threads, *arguments, early):
        assert threads == THREADS
        assert all(value.is_contiguous() for value in arguments if torch.is_tensor(value))
        values = [
            ctypes.c_void_p(value.data_ptr()) if torch.is_tensor(value) else value or ctypes.c_uint64()
            for value in arguments
        ]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)[:3]
        in_step = self.library.launch(getattr(self.library, f"call_{self.name}"), addresses, *blocks)
        assert in_step, f"the threads of {self.name} disagree on a barrier or a shuffle"


@cache
def build(files):
    sources = {path: "" if path.startswith("ptx/") else text for path, text in files}
    built = "".join(sources.values())
    includes = (
        "generated.cuh",
        "generated/architecture.cuh",
        Path(__file__).with_suffix(".h"),
        PrefillBuild.entry,
    )
    unit = [f'#include "{path}"' for path in includes]
    unit += [f"EXPORT({name})" for name in re.findall(r"^KERNEL\S* void (\w+)", built, re.MULTILINE)]
    with tempfile.TemporaryDirectory() as folder:
        for path, text in (sources | {"unit.cpp": "\n".join(unit)}).items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text)
        compiler = shlex.split(os.environ.get("CXX", "g++"))
        subprocess.run([*compiler, *FLAGS, "unit.cpp", "-o", "unit.so"], cwd=folder, check=True)
        library = ctypes.CDLL(str(Path(folder, "unit.so")))
    library.launch.restype = ctypes.c_bool
    return library
