"""GPU time is dear, so compiling and the sanitizer's slow start overlap with other work."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch
from tiny_models import TINY, write_config

from legato.backends.cuda_prefill import prefill_header
from legato.backends.kernel_options import KernelOptions
from legato.backends.select import choose_backend, open_backend
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine.pages import pages_for
from legato.jit.compiler import compile_kernel
from legato.jit.header import DECODE_ENTRY, decode_header
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


@pytest.fixture(scope="session")
def locate(request, tiny_model, tmp_path_factory):
    """`locate(name)` is a folder and its load format."""

    @cache
    def find(name):
        if name in TINY:
            return tiny_model(name), "auto"
        if name == "llama-long":
            config = TINY["llama"] | {"max_position_embeddings": 40_000}
            return write_config(config, tmp_path_factory.mktemp(name)), "dummy"
        if name == "trained":
            return request.getfixturevalue("smollm2"), "auto"
        return SHAPES / name, "dummy"

    return find


@pytest.fixture(scope="session")
def memcheck(tiny_model, tmp_path_factory):
    """compute-sanitizer's running process and the file of its output, or None if it is not installed."""
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if tool is None:
        yield None
        return
    log = tmp_path_factory.mktemp("memcheck") / "log"
    # Libraries probe the driver with calls that may fail, and those are no memory errors.
    command = [tool, "--tool=memcheck", "--error-exitcode=9", "--report-api-errors=no"]
    command += [sys.executable, Path(__file__).with_name("memcheck_target.py"), tiny_model("qwen3")]
    # In torch's pools, an overrun would land in a neighbouring tensor and go unseen.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    yield process, log
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="session", autouse=True)
def _head_start(request, _private_cache, locate):
    """Starts the sanitizer, and fills the kernel cache on every core, for the tests that were selected."""
    tests = [test for test in request.session.items if test.path.parent == Path(__file__).parent]
    if any("memcheck" in test.fixturenames for test in tests):
        request.getfixturevalue("memcheck")
    names = {test.callspec.params["name"] for test in tests if "name" in test.fixturenames}
    machine = Machine(torch.cuda.get_device_properties(0).multi_processor_count)
    # A compile that fails here fails again in the test that needs it, which reports it.
    with ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        for name in sorted(names):
            spec = open_checkpoint(*locate(name)).spec
            program = plan_unchecked(spec, machine)
            for jitter in (False, True):
                pool.submit(compile_kernel, DECODE_ENTRY, decode_header(program, jitter=jitter))
            pool.submit(compile_kernel, "prefill/prefill.cu", prefill_header(spec))


@pytest.fixture(scope="session")
def open_cuda(locate):
    """`open_cuda(name, positions)` is a CUDA backend, and the pages of a row that long."""

    def open_model(name, positions):
        checkpoint, pages = open_checkpoint(*locate(name)), range(pages_for(positions))
        backend = open_backend(choose_backend("cuda"), checkpoint, len(pages), positions, KernelOptions())
        assert backend.name == "cuda"
        return backend, pages

    return open_model
