from unittest.mock import patch

import pytest
from engine.prompt_rig import tokenizer_with  # noqa: F401 (a fixture)
from toy_text import ScriptedBackend, write_model

from legato import LLM
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.cost import position_bytes
from legato.plan.abi import PAGE_POSITIONS


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """`scripted(...)` is a new (LLM, ScriptedBackend), on a folder made by `write_model`."""

    def build(max_model_len=256, pages=None, front=LLM, options=None, **model):
        folder = write_model(tmp_path_factory.mktemp("toy"), **model)
        options = {"device": "cpu", "load_format": "dummy", "max_model_len": max_model_len, **(options or {})}
        if pages:
            graph = open_checkpoint(folder, "dummy").graph
            options["kv_cache_memory_bytes"] = pages * PAGE_POSITIONS * position_bytes(graph)
        backend = ScriptedBackend()
        with patch("legato.engine.base.open_backend", return_value=backend):
            return front(folder, **options), backend

    return build
