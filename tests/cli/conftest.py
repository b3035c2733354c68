import pytest
from toy_text import ScriptedBackend, write_model
from typer.testing import CliRunner

from legato.cli.main import app


@pytest.fixture(scope="session")
def legato():
    """Run the command in this process. A traceback fails the test."""
    return lambda *arguments, stdin=None: CliRunner().invoke(
        app, list(map(str, arguments)), input=stdin, catch_exceptions=False
    )


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The arguments that name a chat model with random weights."""
    return write_model(tmp_path_factory.mktemp("toy")), "--load-format", "dummy", "--device", "cpu"


@pytest.fixture
def scripted_backend(monkeypatch):
    backend = ScriptedBackend()
    monkeypatch.setattr("legato.engine.base.open_backend", lambda *_: backend)
    return backend
