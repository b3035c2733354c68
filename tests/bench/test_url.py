"""`legato bench --url`, against scripted servers on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from legato.bench.client import Client
from legato.cli.main import app

CHUNK = {"choices": [{"text": "some words"}], "usage": None}
STREAM = "text/event-stream"


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


def bench(url, *arguments):
    return CliRunner().invoke(app, ["bench", "toy", "--url", url, "--repeats", "1", *arguments])


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        status, kind, events = self.server.script
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        for event in events:
            text = json.dumps(event)
            self.wfile.write((f"data: {text}\n\n" if kind == STREAM else text).encode())

    def log_message(self, *_):
        """The tests read stderr."""


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_tokens_are_counted_from_usage(server, monkeypatch):
    monkeypatch.setenv("LEGATO_API_KEY", "sesame")

    def a_chunk_a_second(*arguments, complete=Client._complete):
        return 0, [(second, line) for second, (_, line) in enumerate(complete(*arguments)[1], 1)]

    monkeypatch.setattr(Client, "_complete", a_chunk_a_second)
    server.script = 200, STREAM, [*[CHUNK] * 21, usage(2001)]
    report = json.loads(bench(server.url + "/v1/", "--batch", "3", "--json").stdout)
    assert report["decode"][0]["per_token"]["server"]["median"] == pytest.approx(1 / 100)
    assert report["batches"][0]["tokens_per_second"] == pytest.approx(3 * 100)
    assert {request[:2] for request in server.requests} == {("/v1/completions", "Bearer sesame")}


def test_a_second_benchmark_repeats_no_prompt(server):
    server.script = 200, STREAM, [CHUNK, CHUNK, usage(2)]
    assert all(server.url in bench(server.url).stdout for _ in range(2))
    assert len({tuple(body["prompt"]) for *_, body in server.requests}) == 4


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ((404, "application/json", [{"error": {"message": "no such\nmodel"}}]), "'toy': no such model"),
        ((401, "text/plain", ["who?"]), "LEGATO_API_KEY"),
        ((200, "application/json", [CHUNK]), "did not stream"),
        ((200, STREAM, [CHUNK, usage(9)]), "in one chunk"),
        ((200, STREAM, [CHUNK, CHUNK]), "no usage"),
        ((200, STREAM, [CHUNK, usage(1)]), "ignore_eos"),
        ((200, STREAM, [CHUNK, {"error": {"message": "overheated"}}]), "overheated"),
    ],
)
def test_a_reply_that_cannot_be_timed_is_explained(server, script, message):
    server.script = script
    result = bench(server.url)
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]


def test_a_refused_connection_is_explained():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "refused the connection" in bench(f"http://127.0.0.1:{deaf.getsockname()[1]}").stderr


def test_bad_options_send_nothing(server):
    assert "must be like" in bench(server.url.removeprefix("http://")).stderr
    assert "no user" in bench(server.url.replace("//", "//me:secret@")).stderr
    for option in ("--serving=all", "--quantization=fp8", "--speculation"):
        assert "cannot go with --url" in bench(server.url, option).stderr
    assert server.requests == []
