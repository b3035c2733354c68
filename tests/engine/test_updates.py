"""An update is whole, or nothing is served."""

import threading
from concurrent.futures import wait
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from legato import LLM, DeviceError, EngineClosedError, SamplingParams
from legato.weights.parts import PartWriter

TOKENS = [5, 17, 300]
PROMPT = {"prompt_token_ids": TOKENS}
NORM = "model.norm.weight"


def assert_serves_nothing(llm):
    for call in (partial(llm.generate, PROMPT), partial(llm.logits, TOKENS), llm._engine.check_health):
        with pytest.raises(EngineClosedError, match="update failed half way"):
            call()


@pytest.mark.parametrize(
    ("device", "quantization", "ranks"),
    [
        ("cpu", "none", 1),
        pytest.param("emulator", "lossless", 1, marks=pytest.mark.slow),
        pytest.param("emulator", "fp8", 2, marks=pytest.mark.slow),
        *(
            pytest.param("cuda", each, 1, marks=pytest.mark.gpu)
            for each in ("none", "lossless", "fp8", "int4")
        ),
    ],
)
def test_a_half_written_model_serves_nothing_until_it_is_rewritten(
    tiny_model, monkeypatch, device, quantization, ranks
):
    folder = tiny_model("mistral")
    llm = LLM(folder, device=device, quantization=quantization, tensor_parallel_size=ranks, max_model_len=64)
    before, old = llm.logits(TOKENS), load_file(folder / "model.safetensors")
    append, writes = PartWriter.append, []

    def run_out_of_memory(writer, rows):
        if threading.current_thread().name == ("legato-engine" if ranks == 1 else "legato-rank-1"):
            writes.append(rows)
            if len(writes) > 9:
                raise torch.OutOfMemoryError("out of memory")
        append(writer, rows)

    # Exponents so far apart do not pack, so lossless matrices move before the failure.
    new = {key: tensor * 2.0 ** torch.randint(-40, 0, tensor.shape) for key, tensor in old.items()}
    with monkeypatch.context() as patch:
        patch.setattr(PartWriter, "append", run_out_of_memory)
        with pytest.raises(DeviceError, match=r"out of memory.*nothing is served until"):
            llm.update_weights(new)
    assert_serves_nothing(llm)
    llm.update_weights({key: tensor for key, tensor in old.items() if key != NORM})
    with pytest.raises(EngineClosedError, match=r"still to come: model\.norm\.weight$"):
        llm.logits(TOKENS)
    llm.update_weights({NORM: old[NORM]})
    assert torch.equal(llm.logits(TOKENS), before)


def test_work_that_was_under_way_or_queued_ends_with_the_failed_update(scripted):
    llm, backend = scripted()
    backend.step_seconds, queued = 0.01, []

    def fail(update):
        queued.append(llm._engine.call(lambda: "an answer"))
        raise KeyboardInterrupt

    backend.update_weights = fail
    stream = llm.stream(PROMPT, SamplingParams(max_tokens=None, ignore_eos=True))
    next(stream)
    with pytest.raises(DeviceError, match="KeyboardInterrupt"):
        llm.update_weights({NORM: torch.ones(192)})
    for finish in (partial(list, stream), queued[0].result):
        with pytest.raises(EngineClosedError, match="update failed half way"):
            finish()


def test_ctrl_c_waits_for_the_writes_and_a_second_spoils_them(scripted, monkeypatch):
    llm, backend = scripted()
    writing, waiting, events = threading.Event(), threading.Event(), []
    post = llm._engine.update_weights

    def write(update):
        writing.set()
        assert waiting.wait(30)
        events.append("written")

    def interrupted():
        # Not a real signal: if one comes just as a thread starts to block, Python sees it only on waking.
        assert writing.wait(30)
        raise KeyboardInterrupt

    def post_and_interrupt(*arguments):
        done = post(*arguments)
        done.result = interrupted
        return done

    def interrupted_again(futures):
        raise KeyboardInterrupt

    backend.update_weights, llm._engine.update_weights = write, post_and_interrupt
    monkeypatch.setattr("legato.engine.llm.wait", lambda futures: (waiting.set(), wait(futures)))
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights({NORM: torch.ones(192)})
    assert events == ["written"]
    llm.generate(PROMPT)

    writing.clear()
    waiting.clear()
    monkeypatch.setattr("legato.engine.llm.wait", interrupted_again)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights({NORM: torch.ones(192)})
    waiting.set()
    assert_serves_nothing(llm)
