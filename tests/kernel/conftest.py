"""The kernel's results are tested alike on the emulator and on a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel.rig import BATCH_SIZES, MAX_POSITIONS, OTHER_SMS, POOL_PAGES, SAMPLER, VARIANTS, VOCAB
from tiny_models import TINY, write_config

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.megakernel.build import DecodeBuild
from legato.checkpoint.checkpoint import open_checkpoint
from legato.executor.build import PrefillBuild
from legato.model.build import build_graph
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine
from legato.weights.update import checked_update


@pytest.fixture(scope="session", params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, _private_cache, dummy):
    if request.param == "cuda":
        compile_on_every_core(dummy)
    return request.param


@pytest.fixture(scope="session")
def most_sms(device):
    return torch.cuda.get_device_properties(0).multi_processor_count if device == "cuda" else 148


@pytest.fixture(scope="session")
def dummy(tmp_path_factory):
    """`dummy(config)` is a checkpoint with dummy weights."""
    return lambda config: open_checkpoint(write_config(config, tmp_path_factory.mktemp("dummy")), "dummy")


@pytest.fixture(scope="session")
def open_kernel(device):
    """`open_kernel(checkpoint, **options)` is a backend that records its routes."""
    choice = BackendChoice(device, "cuda:0" if device == "cuda" else "cpu", "under test")

    def open_kernel(checkpoint, **options):
        options = KernelOptions(record_routes=True, **options)
        return open_backend(choice, checkpoint, POOL_PAGES, MAX_POSITIONS, options)

    return open_kernel


@pytest.fixture(scope="session")
def load(open_kernel):
    """`load(folder, **options)` is such a backend for a saved model."""
    return lambda folder, **options: open_kernel(open_checkpoint(folder), **options)


@pytest.fixture(scope="module")
def sampler_vocab():
    """A module that tests no search of the vocabulary overrides this with `small_vocab`."""
    return VOCAB


@pytest.fixture(scope="session")
def small_vocab(device):
    """The head is most of what a step costs the emulator."""
    return 131 if device == "emulator" else VOCAB


@pytest.fixture(scope="module")
def load_sampler(open_kernel, dummy, sampler_vocab):
    """`load_sampler(weights, **options)` is one for `rig.SAMPLER`, with some of its weights replaced."""

    def load_sampler(weights=(), vocab=sampler_vocab, **options):
        checkpoint = dummy(SAMPLER | {"vocab_size": vocab})
        backend = open_kernel(checkpoint, **options)
        backend.update_weights(checked_update(checkpoint, weights))
        return backend

    return load_sampler


@pytest.fixture(scope="module")
def sampler(load_sampler):
    return load_sampler()


def compile_on_every_core(dummy):
    """GPU time is dear. A compile that fails here fails again in the test that needs it, which reports it."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return  # the workers fill the cores already, and a pool for each would starve them
    all_sms = torch.cuda.get_device_properties(0).multi_processor_count
    specs = {name: dummy(config).spec for name, config in (TINY | {"sampler": SAMPLER}).items()}

    def build(name, sms=all_sms, width=1, keep_activations=False, **instruments):
        return DecodeBuild(plan_unchecked(specs[name], Machine(sms), keep_activations, width), **instruments)

    builds = [
        *(build(name) for name in specs),
        *(build(name, sms) for name, sms in OTHER_SMS.items()),
        *(build(name, width=width) for name in [*BATCH_SIZES, "sampler"] for width in (1, 8, 16)),
        *(build("sampler", **variant) for variant in VARIANTS),
        build("olmoe", OTHER_SMS["olmoe"], width=8),
        *(PrefillBuild(build_graph(spec)) for spec in specs.values()),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for each in builds:
            pool.submit(each.compile)
