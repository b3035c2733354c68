"""A capture of a CUDA graph breaks other threads' work on the card, so no request causes one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import pytest
import torch
from safetensors.torch import load_file
from toy_text import ScriptedBackend

from legato import LLM, DeviceError, SamplingParams
from legato.executor.kernels import LENGTHS

PARAMS = SamplingParams(max_tokens=2, seed=1, logprobs=1, ignore_eos=True)
NORM = "model.norm.weight"


def replies(llm, lengths):
    prompts = [{"prompt_token_ids": [(length + at) % 97 for at in range(length)]} for length in lengths]
    return [llm.generate(prompt, PARAMS)[0].outputs[0] for prompt in prompts]


def test_graphs_are_renewed_once_the_model_is_whole_again(tiny_model, monkeypatch):
    folder, captures = tiny_model("llama"), []
    monkeypatch.setattr("legato.executor.torch.Executor.capture_graphs", lambda _: captures.append(None))
    llm = LLM(folder, device="cpu", max_model_len=64)
    update = {NORM: load_file(folder / "model.safetensors")[NORM]}
    assert len(captures) == 1
    for call, captured in (
        (lambda: replies(llm, [3]), False),
        (lambda: llm.update_weights(update), True),
        (lambda: llm.sleep(2), False),
        (llm.wake_up, False),  # the norm is still to come
        (lambda: llm.update_weights(update), True),
        (lambda: llm.sleep(1), False),
        (lambda: llm.wake_up(["weights"]), False),
        (lambda: llm.update_weights(update), False),
        (lambda: llm.wake_up(["kv_cache"]), True),
    ):
        captures.clear()
        call()
        assert len(captures) == captured


def test_no_memory_for_graphs_fails_a_load_and_only_slows_an_engine_that_wakes(scripted, monkeypatch, caplog):
    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    llm, _ = scripted()
    before = replies(llm, [3])
    monkeypatch.setattr(ScriptedBackend, "capture_graphs", run_out)
    llm.sleep(0)
    assert llm.wake_up()
    assert "first tokens will be slower" in caplog.text
    assert replies(llm, [3]) == before
    with pytest.raises(DeviceError, match="out of memory"):
        scripted()


@contextmanager
def training():
    """Another thread waits for the card and draws random numbers, either of which a capture can break."""
    done, begun = Event(), Event()

    def train():
        while not done.wait(0.001):
            begun.set()
            torch.rand(8, device="cuda")
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as trainer:
        work = trainer.submit(train)
        begun.wait()
        try:
            yield
        finally:
            done.set()
        work.result()


@pytest.mark.gpu
@pytest.mark.usefixtures("every_graph")
def test_another_thread_may_synchronize_while_requests_meet_new_lengths(tiny_model, monkeypatch):
    lengths, replayed, replay = (5, 100, 300, 700, 2500), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(replay(graph)))
    options = {"max_model_len": 2560, "max_num_seqs": 2, "enable_prefix_caching": False}
    with closing(LLM(tiny_model("llama"), device="cuda", **options)) as llm:
        with training():
            before = replies(llm, lengths)
        llm.sleep()
        llm.wake_up()
        with training():
            assert replies(llm, lengths) == before
        assert {length for length, *_ in llm._backend.executor._graphs} == {*LENGTHS}
    assert len(replayed) == 2 * len(lengths)
