"""Only the Hub's absence lets a test of a trained model skip."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from trained_models import trained_model

from legato.errors import CheckpointError


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It refuses connections until it is activated, and then answers each request with an error."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler, bind_and_activate=False) as server:
        server.server_bind()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.delenv("CI", raising=False)
        yield server


def outcome():
    with pytest.raises((pytest.skip.Exception, CheckpointError)) as caught:
        trained_model("some/model", "LEGATO_TEST_SOME")
    return caught


@pytest.mark.parametrize("offline", [False, True])
def test_without_a_hub_it_skips_except_in_ci(hub, monkeypatch, offline):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert outcome().match("the Hub is out of reach: set LEGATO_TEST_SOME")
    monkeypatch.setenv("CI", "true")
    assert outcome().type is CheckpointError


def test_a_hub_that_answers_with_an_error_fails_it(hub):
    hub.server_activate()
    threading.Thread(target=hub.handle_request, daemon=True).start()
    assert outcome().match("501")
