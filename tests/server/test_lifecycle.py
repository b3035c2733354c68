"""Clients that leave or dawdle, engines that fail, and the server's start and end."""

import asyncio
import signal
import socket
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import Mock, patch

import pytest
from server.harness import CHAT, COMPLETIONS, HELLO, read_events, serve_in_thread, wait_until
from server.puppet import puppet_llm, write_toy

from legato.errors import InputError, KernelError
from legato.server.http import limits
from legato.server.http.access import Access
from legato.server.http.listener import bind
from legato.server.lifecycle import Server
from legato.server.service import Service

ENDLESS = {"messages": HELLO}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_in_the_queue_or_in_decode_frees_its_place(start, stream):
    client = start(engine={"max_num_seqs": 1})
    client.puppet.step_seconds = 0.02
    stats = client.llm.stats
    with closing(client.open(CHAT, ENDLESS | {"stream": stream})):
        wait_until(lambda: stats().generated_tokens_total)
        with closing(client.open(CHAT, ENDLESS | {"stream": stream})):
            wait_until(lambda: stats().waiting)
        wait_until(lambda: not stats().waiting, seconds=5)
        assert stats().running == 1
    wait_until(client.is_idle, seconds=5)
    assert client.metrics()["finished_choices_total:cancelled"] == 2


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_in_prefill_frees_its_pages(start, stream):
    client = start(model={"max_position_embeddings": 200_000}, engine={"max_model_len": 200_000})
    client.puppet.prefill_seconds = 0.5
    with closing(client.open(COMPLETIONS, {"prompt": [5] * 190_000, "stream": stream})):
        wait_until(lambda: client.llm.stats().kv_pages_used)
    wait_until(client.is_idle, seconds=5)
    assert client.llm.stats().generated_tokens_total == 0


def test_a_client_that_does_not_read_holds_no_slot_and_loses_nothing(start):
    client = start(engine={"max_num_seqs": 1})
    body = {"max_tokens": 4000, "stream": True, "n": 2, "logprobs": True, "top_logprobs": 20}  # over 9 MB
    with closing(client.open(CHAT, ENDLESS | body)) as slow:
        wait_until(lambda: client.llm.stats().generated_tokens_total)
        assert client.post(COMPLETIONS, prompt="a")["usage"]["completion_tokens"] == 16
        wait_until(client.is_idle)
        assert len(read_events(slow.getresponse().read())) == 8000


@contextmanager
def held_up(client):
    """Prompts that begin with "slow" wait in preparation until the block ends. It yields those begun."""
    begun, release, prepare = [], threading.Event(), client.llm.prompt_request

    def slowly(prompt, *arguments, **options):
        if prompt["prompt"].startswith("slow"):
            begun.append(prompt["prompt"])
            release.wait(30)
        return prepare(prompt, *arguments, **options)

    with patch.object(client.llm, "prompt_request", slowly):
        yield begun
        release.set()
        wait_until(lambda: not client.service.budget.claims)


KINDS = {
    "plain": {"user": "a" * limits.TINY_BODY_BYTES},
    "schema": {"response_format": {"type": "json_object"}},
    "large": {"user": "a" * limits.LARGE_BODY_BYTES},
    "huge": {"user": "a" * limits.HUGE_BODY_BYTES},
}


@pytest.mark.parametrize("slow", KINDS)
def test_slow_preparations_hold_up_no_other_kind_and_one_holds_up_nobody(toy, slow):
    with held_up(toy) as begun, ExitStack() as stack:

        def send_slow():
            stack.enter_context(closing(toy.open(COMPLETIONS, {"prompt": "slow"} | KINDS[slow])))

        send_slow()
        wait_until(lambda: begun)
        toy.post(COMPLETIONS, prompt="a", max_tokens=1, **KINDS[slow])
        for _ in range(5):
            send_slow()
        wait_until(lambda: len(toy.service.budget.claims) == 6 and len(begun) > 1)
        for kind in KINDS.keys() - {slow}:
            toy.post(COMPLETIONS, prompt="a", max_tokens=1, **KINDS[kind])
        assert len(toy.service.budget.claims) >= 6


def test_preparation_stops_for_a_client_that_has_left(toy):
    body = {"prompt": ["slow", "slow again"]} | KINDS["large"]
    with held_up(toy) as begun:
        with ExitStack() as stack:
            for _ in range(5):
                stack.enter_context(closing(toy.open(COMPLETIONS, body)))
            wait_until(lambda: len(begun) == 2 and toy.service.budget.held > 5 * limits.LARGE_BODY_BYTES)
        wait_until(lambda: not toy.service.budget.claims)
        toy.service.lanes._large.submit(done := Mock())
    wait_until(lambda: done.called)
    assert begun == ["slow", "slow"]


@pytest.mark.parametrize(
    ("fields", "on_the_loop"),
    [
        ({}, True),
        ({"prompt": [5, 6]}, True),
        ({"prompt": ["a", "b"]}, False),
        ({"user": "a" * limits.TINY_BODY_BYTES}, False),
        ({"response_format": {"type": "json_object"}}, False),
    ],
)
def test_only_a_tiny_plain_request_is_prepared_on_the_loop(toy, fields, on_the_loop):
    def refuse(*_, **__):
        raise InputError(threading.current_thread().name)

    with patch.object(toy.llm, "prompt_request", refuse):
        thread = toy.post(COMPLETIONS, 400, **{"prompt": "a"} | fields)["error"]["message"]
    assert thread.startswith("legato-prepare") != on_the_loop
    assert sys.getswitchinterval() < 1e-3  # or else the other threads would hold up every token


def test_a_port_that_was_taken_while_the_model_loaded_is_refused(toy):
    with bind("127.0.0.1", 0) as slower, bind(*slower.getsockname()) as faster:
        faster.listen()
        with pytest.raises(InputError, match="cannot listen"):
            asyncio.run(Server(Service(toy.llm, ["toy"]), Access()).serve_on(slower, on_ready=Mock()))


def test_a_fault_fails_the_running_requests_and_the_engine_recovers(toy):
    def fail_once(error):
        toy.puppet.before_step = Mock(side_effect=[None, error, *[None] * 99])

    fail_once(KernelError("stalled"))
    first, last = toy.stream(COMPLETIONS, prompt="a")
    assert (first["choices"][0]["finish_reason"], last["error"]["message"]) == (None, "stalled")
    fail_once(ZeroDivisionError("internals"))
    assert "internals" not in toy.post(COMPLETIONS, 500, prompt="a")["error"]["message"]
    assert toy.fetch("/health").status == 200
    assert toy.post(COMPLETIONS, prompt="a")["usage"]["completion_tokens"] == 16


def test_health_fails_if_the_engine_cannot_recover(start):
    client = start()
    client.puppet.before_step = Mock(side_effect=KernelError("the card is gone"))
    client.post(COMPLETIONS, 500, prompt="a")
    assert client.fetch("/health").status == 503
    assert "the card is gone" in client.post(COMPLETIONS, 503, prompt="a")["error"]["message"]


def test_health_waits_for_the_kernels(tmp_path):
    llm, puppet = puppet_llm(write_toy(tmp_path))
    compiled = threading.Event()
    puppet.on_prepare = lambda: compiled.wait(30)
    with serve_in_thread(llm, wait=False) as client:
        assert [client.fetch("/health").status, client.fetch(CHAT, ENDLESS).status] == [503, 503]
        compiled.set()
        wait_until(lambda: client.fetch("/health").status == 200)


def test_a_failed_warm_up_ends_the_server(tmp_path):
    llm, puppet = puppet_llm(write_toy(tmp_path))
    puppet.on_prepare = Mock(side_effect=KernelError("it spills"))
    with bind("127.0.0.1", 0) as listener, pytest.raises(KernelError, match="it spills"):
        asyncio.run(Server(Service(llm, ["toy"]), Access()).serve_on(listener, on_ready=Mock()))


def test_a_drain_finishes_what_it_can_and_then_says_why_not(start):
    client = start(shutdown_timeout=2)
    client.puppet.step_seconds = 0.01
    with (
        closing(client.open(CHAT, ENDLESS | {"stream": True, "max_tokens": 50})) as short,
        closing(client.open(CHAT, ENDLESS | {"stream": True})) as endless,
    ):
        wait_until(lambda: client.llm.stats().running == 2)
        client.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: client.fetch("/health").status == 503)
        assert client.fetch(CHAT, ENDLESS).status == 503
        assert read_events(short.getresponse().read())[-1]["choices"][0]["finish_reason"] == "length"
        assert "closed" in read_events(endless.getresponse().read())[-1]["error"]["message"]


def test_small_writes_are_not_delayed(toy):
    with closing(toy.open("/health")) as connection:
        connection.getresponse().read()
        address = connection.sock.getsockname()
        (served,) = [each for each in [*toy.server.server_state.connections] if each.client == address]
        assert served.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
