"""The benchmark's longest context, in the real engine with a GPU's budgets, but with nothing computed."""

from pathlib import Path

import pytest
import torch
from toy_text import ScriptedBackend

from legato.backends.protocol import PrefillOutput, SampledToken
from legato.bench.run import run_benchmark
from legato.bench.workload import Workload
from legato.config import ModelConfig
from legato.engine.prefill_budget import PrefillBudget

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
CONTEXT = 131_072


class Counting(ScriptedBackend):
    def resize_slots(self, slots):
        pass

    def copy_slot(self, source, target):
        pass

    def _prefill(self, row, token_ids, sample, *_):
        return PrefillOutput(sample and SampledToken(1), [])

    def decode_batch(self, seqs, steps, *_):
        self._follow_prefill(seqs)
        yield from [[SampledToken(1)]] * steps


@pytest.mark.parametrize(
    ("shape", "kv_bytes"),
    [("Qwen3.5-9B", 32_768 * CONTEXT), ("gemma-4-26B-A4B", 20_480 * CONTEXT + 204_800 * 1024)],
)
def test_it_is_prefilled_once_and_holds_what_its_shapes_predict(shape, kv_bytes, monkeypatch):
    backend, budget_of = Counting(), PrefillBudget.of

    def open_backend(_, checkpoint, *__):
        backend.graph = checkpoint.graph
        return backend

    monkeypatch.setattr("legato.engine.base.open_backend", open_backend)
    monkeypatch.setattr("legato.engine.memory.free_bytes", lambda _: 80 * 10**9)
    monkeypatch.setattr("legato.bench.run._Benchmark._transformers", lambda _: {})
    monkeypatch.setattr(PrefillBudget, "of", lambda spec, *_: budget_of(spec, torch.device("cuda")))
    config = ModelConfig(SHAPES / shape, device="cpu", load_format="dummy")
    report = run_benchmark(config, Workload(positions=[CONTEXT], repeats=3))
    assert report.failures == {}
    assert CONTEXT < sum(map(sum, backend.passes)) < CONTEXT + 2048
    state = report.decode[-1].state
    assert kv_bytes <= state.predicted <= state.held < 1.02 * kv_bytes
