"""compute-sanitizer finds no bad access in a tiny model's prefill and decode, or in the public ops."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
TESTS = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.apart,
    pytest.mark.skipif(TOOL is None, reason="needs compute-sanitizer"),
]


def test_memcheck_is_clean(tiny_model):
    assert "the cuda backend made 3 tokens" in memcheck("gpu/memcheck_target.py", tiny_model("qwen3"))


def test_attention_is_clean():
    assert re.search(r"\b(\d+) of \1 results are finite", memcheck("ops/attention_memcheck_target.py"))


def test_the_layer_of_experts_is_clean():
    assert re.search(r"\b0 of [1-9]\d* results are not finite", memcheck("ops/moe_memcheck_target.py"))


def test_the_gemm_is_clean():
    assert re.search(r"\b(\d+) of \1 results are finite", memcheck("ops/gemm_memcheck_target.py"))


def memcheck(script, *arguments):
    # Libraries probe the driver with calls that may fail, and those are no memory errors.
    command = [TOOL, "--tool=memcheck", "--error-exitcode=9", "--report-api-errors=no"]
    command += [sys.executable, TESTS / script, *arguments]
    # In torch's pools, an overrun would land in a neighbouring tensor and go unseen.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=360)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # the tool's child too
    print(f"\n{output[-4000:]}")
    assert process.returncode == 0
    assert "ERROR SUMMARY: 0 errors" in output
    return output
