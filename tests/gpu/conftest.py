"""Models of real shapes on the GPU, which first wait for their memory."""

import json
import time
from pathlib import Path

import pytest
from tiny_models import TINY, write_config

from legato.backends.choice import choose_backend
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.quantization import choose_quantization
from legato.checkpoint.checkpoint import open_checkpoint
from legato.checkpoint.quantized import AT_LOAD
from legato.engine.cache.pages import pages_for
from legato.oracle.report import Status
from legato.oracle.table import print_report
from legato.oracle.verify import verify
from legato.plan.layout import WeightLayout

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


@pytest.fixture
def locate(request, tiny_model, tmp_path, room):
    """`locate(name)` is a folder and its load format. A test may load one model with a real shape."""

    def find(name, routing="spread"):
        if name in TINY:
            return tiny_model(name, routing), "auto"
        if name == "llama-long":
            return write_config(TINY["llama"] | {"max_position_embeddings": 40_000}, tmp_path), "dummy"
        if name == "Qwen3-30B-A3B":  # whole, it would leave the other workers no memory
            config = json.loads((SHAPES / name / "config.json").read_text()) | {"num_hidden_layers": 12}
            place = write_config(config, tmp_path), "dummy"
        elif name == "trained":
            place = request.getfixturevalue("smollm2"), "auto"
        else:
            place = SHAPES / name, "dummy"
        room(WeightLayout(open_checkpoint(*place).graph).nbytes)
        return place

    return find


@pytest.fixture
def open_cuda(locate):
    """`open_cuda(name, positions)` is a CUDA backend, and the pages of a row that long."""

    def open_model(name, positions, pool_pages=None, quantization=None):
        choice, pages = choose_backend("cuda"), range(pages_for(positions))
        checkpoint = choose_quantization(choice, open_checkpoint(*locate(name)), quantization)
        backend = open_backend(choice, checkpoint, pool_pages or len(pages), positions, KernelOptions())
        assert backend.name == "cuda"
        return backend, pages

    return open_model


@pytest.fixture
def assert_verifies(locate):
    """Every check must pass: none may be skipped or not applicable."""

    def run(name, routing="spread", positions=(), quantization=None, ranks=1, by_experts=False):
        folder, load_format = locate(name, routing)
        start = time.perf_counter()
        report = verify(
            folder,
            device="cuda:0",
            load_format=load_format,
            positions=positions,
            quantization=quantization,
            tensor_parallel_size=ranks,
            enable_expert_parallel=by_experts,
        )
        print(f"\n{name}: {time.perf_counter() - start:.1f} s")
        print_report(report)
        assert (report.backend, report.ranks.count) == ("cuda", ranks)
        statuses = {outcome.status for outcome in report.checks.values()}
        assert statuses == {Status.PASSED, *[Status.MEASURED] * (quantization in AT_LOAD)}, report.failures

    return run
