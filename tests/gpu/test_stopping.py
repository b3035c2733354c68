"""A hang, a dropped stream and Ctrl-C all end the kernel, and the process works afterwards."""

import os
import signal
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from planted_faults import FAULTS, plant

from legato import LLM, KernelError, SamplingParams
from legato.backends.protocol import Row

pytestmark = pytest.mark.gpu

STOP_SECONDS = 0.05
PROMPT = {"prompt_token_ids": list(range(100, 132))}
SHORT = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = replace(SHORT, max_tokens=3000)  # seconds of work


@pytest.mark.parametrize("quantization", ["none", "lossless"])
def test_a_hang_ends_as_an_error_that_names_the_task(open_cuda, tmp_path, quantization):
    backend, pages = open_cuda("llama", 64, quantization=quantization)
    row, tokens, shipped = Row(0, pages), [5, 6, 7], backend.options
    before = backend.logits(row, tokens)
    backend.configure(replace(shipped, kernels=plant(FAULTS["hang"], tmp_path), deadline_seconds=0.2))
    start = time.perf_counter()
    with pytest.raises(KernelError, match="DOWN of layer 1") as caught:
        backend.logits(row, tokens)
    seconds = time.perf_counter() - start
    print(f"\nafter {seconds:.2f} s: {caught.value}")
    assert seconds < 5
    backend.configure(shipped)
    assert torch.equal(backend.logits(row, tokens), before)


def _drop_a_stream(llm):
    stream = llm.stream(PROMPT, LONG)
    for _ in range(20):
        next(stream)
    asked = time.perf_counter()
    del stream
    return asked


def _press_ctrl_c(llm):
    asked = []

    def press():
        asked.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    # A process that a shell started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, press)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPT, LONG)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    return asked[0]


def test_an_interruption_stops_the_kernel_at_once(locate):
    # A cached prefix would change the prefill's sums, and so perhaps the tokens.
    settings = {"max_model_len": 4096, "kv_cache_memory_bytes": 1 << 28, "enable_prefix_caching": False}
    with closing(LLM(locate("Llama-3.2-1B")[0], device="cuda", load_format="dummy", **settings)) as llm:
        assert llm.backend.name == "cuda"
        before = llm.generate(PROMPT, SHORT)[0].outputs[0].token_ids
        for interrupt in (_drop_a_stream, _press_ctrl_c):
            asked = interrupt(llm)
            torch.cuda.synchronize()  # waits for the kernel too, if it runs on
            seconds = time.perf_counter() - asked
            print(f"\n{interrupt.__name__}: the GPU was idle after {seconds * 1e3:.1f} ms")
            assert seconds < STOP_SECONDS
            assert llm.generate(PROMPT, SHORT)[0].outputs[0].token_ids == before
