"""A hang, a dropped stream and Ctrl-C all end the kernel, and the process works afterwards.

`legato bench --serving cancel` times a stop. The tests count steps, which a busy card cannot add to.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import takewhile

import pytest
import torch
from planted_faults import FAULTS, plant
from server.harness import wait_until

from legato import LLM, KernelError, SamplingParams
from legato.backends.protocol import Row

LEAVING_STEPS = 3  # one whose token is on its way, one past its look at the stop flag, and one that sees it
TOKENS_READ = 3
PROMPT = {"prompt_token_ids": list(range(100, 132))}
SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
LONG = replace(SHORT, max_tokens=4000)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "lossless"])
def test_a_hang_ends_as_an_error_that_names_the_task(open_cuda, tmp_path, quantization):
    backend, pages = open_cuda("llama", 64, quantization=quantization)
    row, tokens, shipped = Row(0, pages), [5, 6, 7], backend.options
    before = backend.logits(row, tokens)
    backend.configure(replace(shipped, kernels=plant(FAULTS["hang"], tmp_path), deadline_seconds=0.2))
    with pytest.raises(KernelError, match="DOWN of layer 1"):
        backend.logits(row, tokens)
    assert backend.executable.launcher.done()
    backend.configure(shipped)
    assert torch.equal(backend.logits(row, tokens), before)


def _drop_a_stream(llm):
    stream = llm.stream(PROMPT, LONG)
    for _ in range(TOKENS_READ):
        next(stream)
    del stream


def _press_ctrl_c(llm):
    enough = llm.stats().generated_tokens_total + TOKENS_READ

    def press():
        wait_until(lambda: llm.stats().generated_tokens_total >= enough)
        os.kill(os.getpid(), signal.SIGINT)

    # A process that a shell started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as finger:
            finger.submit(press)
            with pytest.raises(KeyboardInterrupt):
                llm.generate(PROMPT, LONG)
    finally:
        signal.signal(signal.SIGINT, handler)


def _count_late_steps(backend, monkeypatch):
    """For each launch from now on, the steps that end while the host waits for the kernel to leave."""
    late, launcher, rows = [], backend.executable.launcher, backend._rows

    def steps_done():
        return len([*takewhile(bool, map(rows.samples, range(len(rows._tokens))))])

    def counting_wait(wait=launcher.wait):
        before = steps_done()
        wait()
        late.append(steps_done() - before)

    monkeypatch.setattr(launcher, "wait", counting_wait)
    return late


@pytest.mark.parametrize(
    ("device", "model", "sms"),
    [pytest.param("cuda", "Llama-3.2-1B", None, marks=pytest.mark.gpu), ("emulator", "llama-long", 2)],
)
def test_an_interruption_stops_the_kernel_within_a_few_steps(locate, monkeypatch, device, model, sms):
    settings = {"max_model_len": 4096, "kv_cache_memory_bytes": 1 << 28, "enable_prefix_caching": False}
    with closing(LLM(locate(model)[0], device=device, load_format="dummy", num_sms=sms, **settings)) as llm:
        assert llm.backend.name == device
        before = llm.generate(PROMPT, SHORT)[0].outputs[0].token_ids
        late_steps = _count_late_steps(llm._backend, monkeypatch)
        for interrupt in (_drop_a_stream, _press_ctrl_c):
            generated = llm.stats().generated_tokens_total
            interrupt(llm)
            wait_until(lambda: not llm.stats().running)
            assert llm.stats().generated_tokens_total - generated < LONG.max_tokens
            assert llm.generate(PROMPT, SHORT)[0].outputs[0].token_ids == before
        assert max(late_steps) <= LEAVING_STEPS
