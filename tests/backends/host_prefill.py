"""FusedPrefill on the CPU, with the real sources of its kernels built for the host."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from legato.backends.fused_prefill import FusedPrefill
from legato.backends.prefill_kernels import PREFILL_ENTRY, THREADS, prefill_header
from legato.jit.sources import GENERATED, read_sources
from legato.ops.attention_torch import attend_paged

FLAGS = ["-std=c++20", "-O1", "-I.", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]


class HostPrefill(FusedPrefill):
    _attend_paged = staticmethod(attend_paged)  # only a GPU can run the wgmma kernel

    def __init__(self, spec, weights, kv, rope_table):
        library = build(prefill_header(spec, weights.format))
        super().__init__(spec, weights, kv, rope_table, partial(HostKernel, library))

    def _matrix(self, name):
        """Only a GPU can run the experts' kernel, so torch multiplies them."""
        return self._weights.matrix(name) if ".expert_" in name else super()._matrix(name)


class HostKernel:
    def __init__(self, library, name):
        self.library, self.name = library, name

    def launch(self, grid, threads, *arguments):
        assert threads == THREADS
        assert all(value.is_contiguous() for value in arguments if torch.is_tensor(value))
        values = [
            ctypes.c_void_p(value.data_ptr()) if torch.is_tensor(value) else value or ctypes.c_uint64()
            for value in arguments
        ]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks = (grid, 1, 1) if isinstance(grid, int) else grid
        in_step = self.library.launch(getattr(self.library, f"call_{self.name}"), addresses, *blocks)
        assert in_step, f"the threads of {self.name} disagree on a barrier or a shuffle"


@cache
def build(header):
    sources = {
        path: "" if path.startswith("ptx/") else text
        for path, text in read_sources().items()
        if not path.startswith("decode/")
    }
    dense = "#define HAS_EXPERTS 0" in header
    built = "".join(text for path, text in sources.items() if not (dense and path == "prefill/route.cuh"))
    includes = GENERATED, Path(__file__).with_suffix(".h"), PREFILL_ENTRY
    unit = [f'#include "{path}"' for path in includes]
    unit += [f"EXPORT({name})" for name in re.findall(r"^KERNEL void (\w+)", built, re.MULTILINE)]
    with tempfile.TemporaryDirectory() as folder:
        for path, text in (sources | {GENERATED: header, "unit.cpp": "\n".join(unit)}).items():
            Path(folder, path).parent.mkdir(exist_ok=True)
            Path(folder, path).write_text(text)
        compiler = shlex.split(os.environ.get("CXX", "g++"))
        subprocess.run([*compiler, *FLAGS, "unit.cpp", "-o", "unit.so"], cwd=folder, check=True)
        library = ctypes.CDLL(str(Path(folder, "unit.so")))
    library.launch.restype = ctypes.c_bool
    return library
