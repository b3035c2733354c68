"""Checked calls into NVRTC and the CUDA driver. `cuda.bindings` loads on first use: CPUs do without it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from legato.errors import DeviceError


@functools.cache
def nvrtc() -> Any:
    """The `cuda.bindings.nvrtc` module. If torch has loaded an NVRTC of its own, it takes that one."""
    module = _import("nvrtc")
    try:
        module.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        package = "nvidia-cuda-nvrtc" + "-cu12" * (torch.version.cuda or "").startswith("12.")
        raise DeviceError(f"NVRTC, which compiles the kernel, is missing: pip install {package}") from error
    return module


@functools.cache
def driver() -> Any:
    """The `cuda.bindings.driver` module, with its library loaded."""
    module = _import("driver")
    try:
        module.cuDriverGetVersion()
    except (RuntimeError, OSError) as error:
        raise DeviceError("no NVIDIA driver is installed") from error
    return module


def call(function: Callable[..., Any], *args: object) -> Any:
    """The result of an NVRTC or driver function: None, a value or a list. Raises unless it succeeded."""
    status, *results = function(*args)
    if status.value != 0:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results or None


def nvrtc_version() -> tuple[int, int]:
    major, minor = call(nvrtc().nvrtcVersion)
    return major, minor


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    version = call(driver().cuDriverGetVersion)
    return version // 1000, version % 1000 // 10


def device_attribute(index: int, name: str) -> int:
    cuda = driver()
    attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cuda.cuDeviceGetAttribute, attribute, call(cuda.cuDeviceGet, index)))


def has_peer_atomics(index: int, peer: int) -> bool:
    """cudaDevP2PAttrNativeAtomicSupported, of the link from one GPU to another."""
    cuda = driver()
    call(cuda.cuInit, 0)
    attribute = cuda.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    devices = (call(cuda.cuDeviceGet, each) for each in (index, peer))
    return bool(call(cuda.cuDeviceGetP2PAttribute, attribute, *devices))


def _import(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise DeviceError("the CUDA bindings are missing: pip install cuda-bindings") from error
