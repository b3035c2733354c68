"""Fixtures and settings that all tests share."""

import gc
import os
from functools import cache

import pytest
import torch
from hypothesis import settings

pytest_plugins = ["gpu_suite"]

# The same examples on every run, and no deadline for a busy machine to miss.
settings.register_profile("legato", derandomize=True, deadline=None)
settings.load_profile("legato")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep compiled kernels out of the user's own cache, unless LEGATO_CACHE_DIR asks for one."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("LEGATO_CACHE_DIR"):
            # The workers of one run share it, or each would compile the same builds.
            own = tmp_path_factory.getbasetemp()
            run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
            patch.setenv("LEGATO_CACHE_DIR", str(run / "cache"))
        yield


@pytest.fixture(params=[1, 3])
def torch_threads(request):
    """Three cut an op's elements in the middle of a row."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(name)` is the folder of one of `tiny_models.TINY`. It is shared: edit only a copy.

    `tiny_model(name, "same")` and `tiny_model(name, "tied")` have the routings of `tiny_models.save_model`.
    """
    from tiny_models import save_tiny  # importing transformers takes seconds, and many tests need none of it

    return cache(lambda name, routing="spread": save_tiny(name, tmp_path_factory.mktemp(name), routing))


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small trained chat model. Without a network, name one in LEGATO_TEST_SMOLLM2."""
    return _trained_model("HuggingFaceTB/SmolLM2-135M-Instruct", "LEGATO_TEST_SMOLLM2")


@pytest.fixture(scope="session")
def granite():
    """The folder of a trained chat model with experts (2.7 GB), or the one named in LEGATO_TEST_GRANITE."""
    return _trained_model("ibm-granite/granite-3.1-1b-a400m-instruct", "LEGATO_TEST_GRANITE")


def _trained_model(hub_id, variable):
    from trained_models import trained_model  # it imports transformers too

    return trained_model(hub_id, variable)
