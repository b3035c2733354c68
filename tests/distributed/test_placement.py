"""The kernel spans GPUs only where every link can carry its words whole. The driver is a stand-in."""

import os
from itertools import permutations

import pytest
import torch

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.placement import place_ranks
from legato.checkpoint.checkpoint import open_checkpoint
from legato.distributed import torchrun
from legato.errors import InputError
from legato.model.spec import Split

cuda = pytest.importorskip("cuda.bindings.driver", reason="the bindings are installed on Linux only")

LINKS = [*permutations(range(3), 2)]


@pytest.fixture
def without_atomics(monkeypatch):
    """Four Hopper cards with peer access. Add links to the set that it returns."""
    lacking, success = set(), cuda.CUresult.CUDA_SUCCESS

    def attribute(which, source, target):
        assert which == cuda.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        assert source != target  # the driver refuses that
        return success, int((source, target) not in lacking)

    def hopper(name):
        return BackendChoice("cuda", name.replace("auto", "cuda:0"), "it can run the kernel")

    monkeypatch.setattr(cuda, "cuInit", lambda flags: (success,))
    monkeypatch.setattr(cuda, "cuDeviceGet", lambda index: (success, index))
    monkeypatch.setattr(cuda, "cuDeviceGetP2PAttribute", attribute)
    monkeypatch.setattr("legato.jit.bindings.driver", lambda: cuda)
    monkeypatch.setattr("legato.backends.placement.choose_backend", hopper)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: True)
    return lacking


@pytest.fixture
def launched(monkeypatch):
    """`launched(*environments)` makes this process rank 0 under torchrun, beside ranks with those."""

    def launch(*others):
        store = torch.distributed.HashStore()
        monkeypatch.setattr(torchrun, "_open_store", lambda: store)
        monkeypatch.setattr(torchrun._TorchrunProcesses, "connect", lambda _: None)
        monkeypatch.setattr(torchrun, "_connected_processes", torchrun._connected_processes.__wrapped__)
        own = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": str(1 + len(others)), "GROUP_RANK": "0"}
        for name, value in (own | {"RANK": "0"}).items():
            monkeypatch.setenv(name, value)
        for rank, changes in enumerate(others, 1):
            for name in ("GROUP_RANK", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
                store.set(f"{name} {rank}", changes.get(name, os.environ.get(name, "unset")))

    return launch


@pytest.mark.parametrize("by_torchrun", [False, True])
def test_one_link_without_native_atomics_rules_out_the_kernel(without_atomics, launched, by_torchrun):
    if by_torchrun:
        launched({}, {})
    assert place_ranks("auto", Split(3)).name == "cuda"
    for one, other in LINKS:
        without_atomics.add((one, other))
        choice = place_ranks("auto", Split(3))
        assert (choice.name, choice.devices) == ("torch", ("cuda:0", "cuda:1", "cuda:2"))
        assert f"from cuda:{one} to cuda:{other} has no native atomics" in choice.reason
        without_atomics.clear()


def test_only_the_links_between_the_named_cards_count(without_atomics):
    without_atomics.update(LINKS)
    names = [place_ranks(each, Split(2)).name for each in ("cuda:2,cuda:3", "cuda:1,cuda:1", "cuda:2,cuda:1")]
    assert names == ["cuda", "cuda", "torch"]


def test_the_fallback_is_announced(without_atomics, tiny_model, monkeypatch, caplog):
    without_atomics.add((1, 0))
    monkeypatch.setattr("legato.distributed.children.Children.start", lambda *_: None)
    monkeypatch.setattr("legato.distributed.processes.lead_processes", lambda *_: None)
    checkpoint = open_checkpoint(tiny_model("mistral"))
    open_backend(place_ranks("auto", Split(2)), checkpoint, 1, 64, KernelOptions())
    assert "not the persistent kernel: the link from cuda:1 to cuda:0 has no native atomics" in caplog.text


def test_ranks_that_each_call_their_own_card_cuda_0_are_not_taken_for_one_card(without_atomics, launched):
    launched({"CUDA_VISIBLE_DEVICES": "5"})
    choice = place_ranks("cuda:0,cuda:0", Split(2))
    assert choice.name == "torch"
    assert "the same CUDA_VISIBLE_DEVICES" in choice.reason


def test_ranks_on_several_nodes_take_the_torch_backend(without_atomics, launched):
    launched({}, {"GROUP_RANK": "1"}, {"GROUP_RANK": "1"})
    choice = place_ranks("auto", Split(4))
    assert (choice.name, choice.ranks_on_device) == ("torch", 1)
    assert "another node" in choice.reason
    assert [choice.device_of(rank).index for rank in range(4)] == [0, 1, 0, 1]
    with pytest.raises(InputError, match="no use for torchrun"):
        place_ranks("cuda:0", Split(4))
