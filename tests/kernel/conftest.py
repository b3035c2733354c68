"""The kernel's results are tested alike on the emulator and on a GPU."""

import pytest
import torch

from legato.backends.kernel_options import KernelOptions
from legato.backends.select import BackendChoice, open_backend
from legato.checkpoint.checkpoint import open_checkpoint


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def load(device):
    """`load(folder, **options)` is a backend with a pool of 24 pages."""

    def load(folder, **options):
        choice = BackendChoice(device, "cuda:0" if device == "cuda" else "cpu", "under test")
        return open_backend(choice, open_checkpoint(folder), 24, 1536, KernelOptions(**options))

    return load


@pytest.fixture
def most_sms(device):
    return torch.cuda.get_device_properties(0).multi_processor_count if device == "cuda" else 148
