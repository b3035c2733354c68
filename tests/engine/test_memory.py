from unittest.mock import Mock

import pytest
import torch
from tiny_models import TINY, write_config

from legato import LLM, DeviceError, SamplingParams
from legato.checkpoint.checkpoint import open_checkpoint
from legato.ops.kv_cache import KvCache
from legato.plan.layout import WeightLayout


@pytest.fixture
def with_room_for(tiny_model, monkeypatch):
    """Load a model where, after its weights and their workspace, memory holds this many pages."""

    def load(pages, **arguments):
        spec = open_checkpoint(tiny_model("llama")).spec
        free = 2 * WeightLayout(spec).nbytes + pages * KvCache.page_bytes(spec)
        monkeypatch.setattr("legato.engine.memory.free_bytes", lambda device: free)
        return LLM(tiny_model("llama"), device="cpu", **arguments)

    return load


def test_the_models_limit_is_used_if_it_fits(with_room_for, caplog):
    assert with_room_for(64).max_model_len == 4096
    assert "lowering" not in caplog.text


def test_the_context_is_lowered_with_a_notice(with_room_for, caplog):
    assert with_room_for(10).max_model_len == 576
    assert "lowering the context to 576 tokens" in caplog.text


def test_a_context_that_was_asked_for_is_never_lowered(with_room_for):
    with pytest.raises(DeviceError, match=r"KV for 641 tokens; max_model_len=640 fits"):
        with_room_for(10, max_model_len=641)
    assert with_room_for(10, max_model_len=640).max_model_len == 640


def test_a_model_too_large_for_this_machine_is_refused_with_the_numbers(tmp_path):
    write_config(
        TINY["llama"] | {"intermediate_size": 2**20, "hidden_size": 3 * 2**20, "head_dim": 64}, tmp_path
    )
    with pytest.raises(DeviceError, match=r"not enough memory: cpu has .* free.* 39,\d+\.\d+ GB of weights"):
        LLM(tmp_path, device="cpu", load_format="dummy")


def test_running_out_while_loading_is_explained(tiny_model, monkeypatch):
    monkeypatch.setattr("legato.engine.llm.open_backend", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(
        DeviceError, match=rf"out of memory while loading the model, on asking for {2**60} bytes"
    ):
        LLM(tiny_model("llama"), device="cpu")


def test_running_out_in_a_prefill_is_explained_and_survived(scripted):
    llm, backend = scripted()
    backend.prefill = Mock(
        side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    )
    with pytest.raises(DeviceError, match=r"while running the model, on asking for 2\.00 GiB"):
        llm.generate("Hello")
    del backend.prefill
    assert llm.generate("Hello", SamplingParams(max_tokens=None))[0].outputs[0].finish_reason == "length"
