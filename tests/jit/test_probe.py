import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from legato.errors import DeviceError
from legato.jit import bindings
from legato.jit.probe import GpuReport, probe_gpu


@pytest.fixture
def pretend(monkeypatch):
    """Makes torch and the bindings describe a machine: by default, one with a working H100."""

    def answer(value):
        return Mock(side_effect=DeviceError(value)) if isinstance(value, str) else Mock(return_value=value)

    def install(built_for="13.0", gpus=1, capability=(9, 0), driver=(13, 0), nvrtc=(13, 0), cooperative=1):
        def is_available():
            warnings.warn("CUDA initialization", stacklevel=1)
            return gpus > 0

        major, minor = capability
        card = SimpleNamespace(name="X", major=major, minor=minor, multi_processor_count=132, total_memory=80)
        monkeypatch.delenv("LEGATO_AS_CARD", raising=False)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", answer(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", answer(card))
        monkeypatch.setattr(bindings, "driver", answer("not loaded"))
        monkeypatch.setattr(bindings, "driver_version", answer(driver))
        monkeypatch.setattr(bindings, "nvrtc_version", answer(nvrtc))
        monkeypatch.setattr(bindings, "device_attribute", answer(cooperative))

    return install


@pytest.mark.filterwarnings("error")
def test_a_hopper_card_is_accepted_without_warnings(pretend):
    pretend()
    assert probe_gpu() == GpuReport("X", (9, 0), 132, 80, "13.0", "13.0")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"built_for": None}, "built without CUDA"),
        ({"driver": "no NVIDIA driver is installed"}, "no NVIDIA driver"),
        ({"driver": (12, 8)}, "supports CUDA 12.8, too old for this torch"),
        ({"built_for": "13.2"}, "shows no GPU"),
    ],
)
def test_what_stops_torch_stops_the_kernel(pretend, machine, reason):
    pretend(gpus=0, **machine)
    report = probe_gpu()
    assert reason in report.torch_refusal
    assert report.kernel_refusal == report.torch_refusal


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"capability": (7, 5)}, "X has 7.5"),
        ({"capability": (12, 0), "nvrtc": (12, 6)}, "needs NVRTC 12.8 or later, not 12.6"),
        ({"built_for": None}, "needs an NVIDIA GPU"),
        ({"nvrtc": "NVRTC is missing"}, "NVRTC is missing"),
        ({"built_for": "12.8", "driver": (12, 8)}, "too old for kernels from NVRTC 13.0"),
        ({"nvrtc": (12, 4)}, "needs NVRTC 12.6 or later, not 12.4"),
        ({"cooperative": 0}, "no cooperative launch"),
    ],
)
def test_torch_may_run_where_the_kernel_cannot(pretend, machine, reason):
    pretend(**machine)
    report = probe_gpu()
    assert report.torch_refusal is None
    assert reason in report.kernel_refusal


@pytest.mark.parametrize(("driver", "nvrtc"), [((12, 6), (12, 6)), ((12, 6), (12, 8)), ((13, 0), (12, 9))])
def test_cuda_12_runs_the_kernel(pretend, driver, nvrtc):
    pretend(built_for="12.6", driver=driver, nvrtc=nvrtc)
    assert probe_gpu().kernel_refusal is None


@pytest.mark.parametrize("verdict", [None, "they failed"])
def test_any_other_card_needs_the_self_check(pretend, monkeypatch, verdict):
    pretend(capability=(8, 6))
    monkeypatch.setattr("legato.jit.probe.self_check", lambda *_: verdict)
    assert probe_gpu().kernel_refusal == verdict


def test_an_index_past_the_last_gpu_is_refused(pretend):
    pretend()
    assert probe_gpu(1).torch_refusal == "there is no GPU 1: torch sees 1"


def test_this_machine_is_reported_as_torch_sees_it():
    assert (probe_gpu().torch_refusal is None) == torch.cuda.is_available()
