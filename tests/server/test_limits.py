"""Connections that dawdle or crowd, and requests that hold much memory."""

import errno
import http.client
import json
import signal
import socket
import time
import tracemalloc
from contextlib import ExitStack, closing, suppress
from unittest.mock import patch

import pytest
from server.harness import CHAT, COMPLETIONS, HELLO, read_events, wait_until

from legato.server.http import limits

HALF = {"Content-Length": "1000"}
WORDY = {"messages": HELLO, "max_tokens": 4000, "logprobs": True, "top_logprobs": 20}


@pytest.fixture
def impatient(monkeypatch):
    for name in ("connections.SEND_SECONDS", "body.SEND_SECONDS", "connections.READ_SECONDS"):
        monkeypatch.setattr(f"legato.server.http.{name}", 0.4)


def connect(client):
    return socket.create_connection(("127.0.0.1", client.port), 30)


def stalled(client, body):
    """A connection whose reply soon fills the buffers between the two."""
    connection = http.client.HTTPConnection("127.0.0.1", client.port, timeout=30)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect(("127.0.0.1", client.port))
    wait_until(lambda: served(client, connection.sock))
    own = served(client, connection.sock).transport.get_extra_info("socket")
    own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
    connection.request("POST", CHAT, json.dumps(body))
    return closing(connection)


def served(client, sock):
    connections = [*client.server.server_state.connections]
    return next((each for each in connections if each.client == sock.getsockname()), None)


def error_of(response):
    return response.status, json.loads(response.read())["error"]["message"]


@pytest.mark.parametrize(
    "start_with",
    [
        b"",
        b"GET /health HTTP/1.1\r\nA: ",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /health HTTP/1.1\r\nA: ",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n\r\n",
    ],
    ids=["nothing", "headers", "a second request", "a body", "a refused body"],
)
def test_a_connection_that_sends_nothing_or_trickles_is_closed(toy, impatient, start_with):
    with connect(toy) as sock:
        wait_until(lambda: served(toy, sock))
        sock.sendall(start_with)

        def closed():
            with suppress(ConnectionError):
                sock.sendall(b"a" if start_with else b"")
            return not served(toy, sock)

        wait_until(closed, seconds=10)


def test_half_a_body_gets_408_and_a_slow_steady_one_its_reply(toy, impatient):
    with closing(toy.open(COMPLETIONS, b"{", HALF)) as half:
        assert error_of(half.getresponse())[0] == 408

    def steady():
        for _ in range(20):
            time.sleep(0.03)
            yield b" " * limits.MIN_BODY_RATE
        yield b'{"prompt": "a"}'

    toy.puppet.step_seconds = 0.04  # nor does the time of the reply count
    assert toy.fetch(COMPLETIONS, steady()).status == 200


def test_headers_are_limited(toy):
    assert toy.fetch("/health", None, {"Cookie": "a" * (limits.MAX_HEADER_BYTES - 200)}).status == 200
    with connect(toy) as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"a" * limits.MAX_HEADER_BYTES)
        assert sock.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_never_reads_is_dropped(toy, impatient, stream):
    with stalled(toy, WORDY | {"max_tokens": 500, "stream": stream}) as connection:
        wait_until(lambda: not served(toy, connection.sock), seconds=10)
        wait_until(lambda: not toy.service.budget.held)


def test_at_the_cap_idle_connections_make_way_and_busy_ones_do_not(start, monkeypatch):
    monkeypatch.setattr("legato.server.http.connections.MAX_CONNECTIONS", 3)
    client = start()
    client.puppet.step_seconds = 0.01
    with ExitStack() as stack:
        half = stack.enter_context(closing(client.open(COMPLETIONS, b"{", HALF)))
        for _ in range(10):
            stack.enter_context(connect(client))
        assert error_of(half.getresponse()) == (503, "the server has its limit of 3 connections: try again")
        for count in (1, 2, 3):
            stack.enter_context(closing(client.open(CHAT, {"messages": HELLO})))
            wait_until(lambda count=count: client.llm.stats().running == count)
        assert stack.enter_context(connect(client)).recv(12) == b"HTTP/1.1 503"
        assert client.llm.stats().running == 3


def test_a_lack_of_descriptors_is_logged_once(start, caplog):
    client = start()
    lack = OSError(errno.EMFILE, "Too many open files")
    with patch("socket.socket.accept", side_effect=lack) as accept, connect(client):
        wait_until(lambda: accept.call_count > 2)
    assert client.fetch("/health").status == 200
    assert [(record.exc_info, "ulimit" in record.message) for record in caplog.records] == [(None, True)]


def test_a_drain_answers_half_a_body_with_503_and_drops_a_stalled_reader_quietly(start, monkeypatch, capfd):
    monkeypatch.setattr("legato.server.lifecycle._LAST_WRITES_SECONDS", 0.5)
    client = start()
    with (
        stalled(client, WORDY | {"max_tokens": 500, "stream": True}) as reader,
        closing(client.open(COMPLETIONS, b"{", HALF)) as half,
    ):
        wait_until(
            lambda: len(client.service.budget.claims) == 2 and client.llm.stats().generated_tokens_total
        )
        client.server.handle_exit(signal.SIGTERM, None)
        assert error_of(half.getresponse()) == (503, "the server is shutting down")
        wait_until(lambda: not served(client, reader.sock) and not client.service.budget.claims)
    assert capfd.readouterr().err == ""


def test_when_memory_runs_out_the_request_that_holds_most_ends(toy, monkeypatch):
    monkeypatch.setattr("legato.server.http.budget.MAX_HELD_BYTES", 400_000)
    budget = toy.service.budget
    with closing(toy.open(COMPLETIONS, b" " * 300_000, {"Content-Length": "999999"})) as hoarder:
        wait_until(lambda: budget.held == 300_000)
        toy.post(COMPLETIONS, prompt="a", user="a" * 200_000)
        assert error_of(hoarder.getresponse())[0] == 429
    assert "400,000 bytes" in toy.post(CHAT, 429, **WORDY)["error"]["message"]
    wait_until(toy.is_idle)
    before = toy.llm.stats().generated_tokens_total
    with stalled(toy, WORDY | {"stream": True}) as reader:
        wait_until(lambda: toy.llm.stats().generated_tokens_total > before + 100 and not budget.claims)
        assert "400,000 bytes" in read_events(reader.getresponse().read())[-1]["error"]["message"]
    wait_until(lambda: toy.is_idle() and not budget.held)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_choices_share_their_prompts_logprobs(toy, stream):
    body = {"prompt": [50] * 200, "n": 128, "prompt_logprobs": 20, "max_tokens": 1, "stream": stream}
    tracemalloc.start()
    try:
        with closing(toy.open(COMPLETIONS, body)) as connection:
            response = connection.getresponse()
            size = sum(map(len, iter(lambda: response.read(2**16), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 5


def test_a_whole_reply_takes_little_more_memory_than_its_text(toy):
    tracemalloc.start()
    try:
        with closing(toy.open(CHAT, WORDY | {"max_tokens": 1000})) as connection:
            response = connection.getresponse()
            size = sum(map(len, iter(lambda: response.read(2**16), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * size
