"""A forked child inherits an LLM without its thread."""

import asyncio
import os
import signal
import threading
import traceback
from functools import partial

import pytest
import torch

from legato import AsyncLLM, EngineClosedError, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def assert_refused_in_a_child(llm, calls):
    """The fork comes while another thread holds the worker's lock."""
    held, forked = threading.Event(), threading.Event()

    def hold():
        with llm._engine._lock:
            held.set()
            forked.wait()

    threading.Thread(target=hold).start()
    held.wait()
    if child := os.fork():
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        for call in calls:
            with pytest.raises(EngineClosedError, match="inherited through fork"):
                call()
        llm.close()  # as its finalizer does at exit
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def test_every_method_says_so_and_the_parent_goes_on(scripted):
    llm, backend = scripted()
    backend.step_seconds = 0.002
    begun, unread = llm.stream("a", ENDLESS), llm.stream("a")
    next(begun)
    calls = [
        *(partial(method, "a") for method in (llm.generate, llm.stream)),
        *(partial(next, stream) for stream in (begun, unread)),
        partial(llm.chat, [{"role": "user", "content": "a"}]),
        partial(llm.logits, [5]),
        partial(llm.update_weights, {"model.norm.weight": torch.ones(192)}),
        llm.warm_up,
        llm.stats,
    ]
    assert_refused_in_a_child(llm, calls)
    assert [*begun][-1].finish_reason == "length"


def test_the_async_engine_says_so_too(scripted):
    llm, backend = scripted(front=AsyncLLM)
    backend.step_seconds = 0.002

    async def main():
        with llm.submit(llm.prompt_request("a", ENDLESS)) as stream:
            steps = [partial(begin, method) for method in (stream.__anext__, llm.drain)]
            assert_refused_in_a_child(llm, [*steps, partial(llm.prompt_request, "a"), llm.check_health])
            assert [event async for event in stream][-1].finish_reason == "length"

    def begin(method):
        method().send(None)

    asyncio.run(main())
