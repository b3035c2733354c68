import statistics
from collections import defaultdict
from contextlib import closing

import pytest
import torch

from legato import LLM
from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.backend import KernelBackend
from legato.bench.batch import steady_part
from legato.bench.routes import experts_used, last_routes
from legato.bench.runners import legato_batch_runner

PROMPTS = [list(range(3, 13)), list(range(40, 70)), list(range(100, 150))]


def test_the_count_is_that_of_the_timed_run_itself(tiny_model):
    heard = {}

    def observe(layer, position, experts):
        heard[layer, position] = experts[0].tolist()

    with closing(LLM(tiny_model("qwen3-moe"), device="cpu", max_model_len=64)) as llm:
        llm._backend.executor.route_observer = observe
        run = steady_part(legato_batch_runner(llm)(PROMPTS, 6))
        llm._backend.executor.route_observer = None
        used = defaultdict(set)
        for prompt, span in zip(PROMPTS, run.timed, strict=True):
            for step, token in enumerate(span):
                for layer in (0, 2):  # the one between is dense
                    used[step, layer].update(heard[layer, len(prompt) - 1 + token])
        assert experts_used(llm, run) == pytest.approx(statistics.fmean(map(len, used.values())))
        assert llm.stats().kv_pages_used == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_expert_that_all_select_counts_once(tiny_model, device):
    with closing(LLM(tiny_model("qwen3-moe", "same"), device=device, max_model_len=64)) as llm:
        assert experts_used(llm, steady_part(legato_batch_runner(llm)(PROMPTS, 4))) == 8


def test_a_kernel_records_for_one_launch_and_dense_layers_are_dropped():
    class Recording(KernelBackend):
        def __init__(self):
            self.options, self.routes = KernelOptions(), None

        def decode_batch(self, seqs, steps):
            if self.options.record_routes:
                self.routes = torch.tensor([[[[0, 1], [2, 3]], [[-1, -1], [-1, -1]], [[4, 5], [6, 7]]]])
            yield []

    backend = Recording()
    layers = last_routes(backend, 2, lambda: [*backend.decode_batch([None, None], 1)])
    assert {layer: own.tolist() for layer, own in layers.items()} == {
        0: [[0, 1], [2, 3]],
        2: [[4, 5], [6, 7]],
    }
    assert not backend.options.record_routes
