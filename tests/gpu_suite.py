"""A pytest plugin with which many workers share one GPU: `make test-gpu`.

Compiling is most of the suite's time. So tables are sampled, tests that share builds go to one worker, and
no build is compiled twice. Lock files share out the card's memory, and give a few tests the card alone.
"""

import fcntl
import gc
import json
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from itertools import cycle
from pathlib import Path

import pytest
import torch

# Tests with real shapes share out this much. The rest of 80 GB holds every process's context and tiny model.
SHARES, SHARE_BYTES = 14, 4 * 10**9

_CARD = pytest.StashKey()
_LONGEST_GRAPH = "legato.executor.cuda._LONGEST_GRAPH"


def pytest_configure(config):
    if config.getoption("dist", None) == "loadgroup":
        config.option.loadscopereorder = False  # it would leave the longest tests for last


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if _is_gpu(item) and not _is_sampled(item)}
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]
    grouping = config.getoption("loadgroup", False)
    for item in filter(_is_gpu, items) if grouping else ():
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    result = yield
    if grouping:
        items.sort(key=_places(items).get)
    return result


def _is_gpu(item):
    return item.get_closest_marker("gpu") is not None


def _values(item, names):
    """None unless it has all those parameters."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return tuple(params[name] for name in names) if names and params.keys() >= {*names} else None


def _is_sampled(item):
    for mark in item.iter_markers("gpu_sample"):
        names, sample = mark.args
        if isinstance(names, str):
            names, sample = [names], zip(sample)
        if (values := _values(item, names)) and values not in [*sample]:
            return False
    return True


def _group(item):
    file, mark = item.nodeid.partition("::")[0], item.get_closest_marker("apart")
    if {"alone", "one_width", "room"} & {*item.fixturenames}:
        key = item.nodeid
    else:
        key = (_values(item, mark.args) or item.nodeid) if mark else ""
    return f"{Path(file).stem}-{zlib.crc32(f'{file}{key}'.encode()):x}"


def _places(items):
    """Large models come evenly, so that few wait for memory. Verifications fill the cores at the end."""

    def kind(item):
        return next((name for name in ("alone", "room", "one_width") if name in item.fixturenames), None)

    places = {}
    for name, (start, length) in {None: (0, 8), "room": (0, 7), "one_width": (8, 1), "alone": (9, 1)}.items():
        own = [item for item in items if kind(item) == name]
        groups = [*dict.fromkeys(map(_group, own))]
        places |= {item: start + length * groups.index(_group(item)) / len(groups) for item in own}
    return places


def pytest_runtest_setup(item):
    if _is_gpu(item) and not _has_hopper():
        pytest.skip("needs a Hopper GPU")


@cache
def _has_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    if not (_is_gpu(item) and _has_hopper() and hasattr(item.config, "workerinput")):
        return (yield)
    folder = Path(item.config.option.basetemp).parent
    with _locked(folder / "gpu-card", fcntl.LOCK_SH) as item.stash[_CARD], _compiling_once(folder):
        result = yield
        _give_back_memory()
    return result


@contextmanager
def _locked(path, mode=fcntl.LOCK_EX):
    with path.open("w") as file:
        fcntl.flock(file, mode)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not, if the test has forked


@contextmanager
def _compiling_once(folder):
    """A worker waits for a build that another has begun."""
    from legato.jit import cache, compiler

    def cached_file(key, *rest):
        with _locked(folder / f"build-{sha256(json.dumps(key).encode()).hexdigest()}"):
            return cache.cached_file(key, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "cached_file", cached_file)
        yield


def _give_back_memory():
    gc.collect()
    with suppress(RuntimeError):  # a test has lost the context, and has failed for that
        torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def _few_graphs():
    """An engine captures only short chunks at load, which is quick. Longer ones then run without a graph."""
    with pytest.MonkeyPatch.context() as patch:
        if _has_hopper():
            patch.setattr(_LONGEST_GRAPH, 128)
        yield


@pytest.fixture
def every_graph(monkeypatch):
    """An engine captures what it does for a user."""
    from legato.executor.kernels import LENGTHS

    monkeypatch.setattr(_LONGEST_GRAPH, LENGTHS[-1])


@pytest.fixture
def alone(request):
    """`alone()` waits until no other test runs, and keeps them off the card. So compile before it."""

    def wait():
        if card := request.node.stash.get(_CARD, None):
            fcntl.flock(card, fcntl.LOCK_EX)  # which first lets go of the shared lock

    return wait


@pytest.fixture
def room(tmp_path_factory):
    """`room(nbytes)` waits until the other workers leave that much and workspace, to the end of the test."""
    folder = tmp_path_factory.getbasetemp().parent  # the same for all workers

    def reserve(nbytes):
        shares = cycle([files.enter_context((folder / f"gpu-share-{i}").open("w")) for i in range(SHARES)])
        held, wanted = set(), min(SHARES, 1 + -(-nbytes // SHARE_BYTES))
        # One worker collects at a time, so two never wait with half of what each needs.
        with _locked(folder / "gpu-turn"):
            while len(held) < wanted:
                with suppress(BlockingIOError):
                    fcntl.flock(share := next(shares), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    held.add(share)
                time.sleep(0.005)

    with ExitStack() as files:
        yield reserve
        _give_back_memory()


@pytest.fixture
def one_width(request, monkeypatch):
    """On a GPU, `verify` takes its batches and drafts at one width, which the test's name chooses."""
    from legato.oracle.coverage import _EFFORTS, Drafts

    widths = ((3, 8), [Drafts(2, 3, delayed=True)]), ((9, 16), [Drafts(1, 15)])
    batches, drafts = widths[zlib.crc32(request.node.name.encode()) % 2]
    monkeypatch.setitem(_EFFORTS, "cuda", replace(_EFFORTS["cuda"], batch_sizes=batches, speculations=drafts))
