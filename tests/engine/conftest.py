from unittest.mock import patch

import pytest
from toy_text import ScriptedBackend, write_model

from legato import LLM


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """`scripted(...)` is a new (LLM, ScriptedBackend), on a folder made by `write_model`."""

    def build(max_model_len=256, **model):
        folder = write_model(tmp_path_factory.mktemp("toy"), **model)
        backend = ScriptedBackend()
        with patch("legato.engine.llm.open_backend", return_value=backend):
            return LLM(folder, device="cpu", load_format="dummy", max_model_len=max_model_len), backend

    return build
