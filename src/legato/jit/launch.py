"""Runs a compiled kernel in torch's context, on torch's streams."""

import ctypes
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from legato.errors import DeviceError
from legato.jit.bindings import call, device_attribute, driver
from legato.jit.build import Build
from legato.jit.probe import card_of
from legato.plan.cards import Architecture

Value: TypeAlias = "ctypes._SimpleCData[Any] | ctypes.Structure | ctypes.Array[Any]"
Argument: TypeAlias = "Value | torch.Tensor | None"


class Kernel:
    """The `extern "C"` kernel `name` of a build, compiled for the device. Any thread may launch it."""

    def __init__(self, build: Build, name: str, device: torch.device) -> None:
        build = build.on(architecture_of(device))
        self.name = name
        self._overlaps = build.architecture.has_tma
        self.shared_bytes = build.shared_bytes
        self.sms = sm_count(device)
        self._device = torch.cuda.current_device() if device.index is None else device.index
        self._function = _load(build.compile().image, name, self.shared_bytes, self._device)

    def launch(
        self,
        grid: int | tuple[int, ...],
        threads: int,
        *args: Argument,
        cooperative: bool = False,
        early: bool = False,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Queue it on that stream, or the current one. A tensor passes its address, and None a null pointer.

        A cooperative launch guarantees that all blocks run at once, so they may wait for one another. An
        early one may start before the kernel ahead of it has ended: see kernels/ptx/overlap.cuh.
        """
        blocks = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        values = [_as_value(arg) for arg in args]  # alive until the driver has copied them
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        handle = (stream or torch.cuda.current_stream(self._device)).cuda_stream
        early = early and self._overlaps
        config = _launch_config(blocks, threads, self.shared_bytes, handle, cooperative, early)
        with entered(self._device):
            if cooperative:
                self._require_resident(math.prod(blocks), threads)
            call(driver().cuLaunchKernelEx, config, self._function, ctypes.addressof(addresses), 0)

    def _require_resident(self, blocks: int, threads: int) -> None:
        most = _resident_blocks(int(self._function), threads, self.shared_bytes, self._device)
        if blocks > most:
            raise DeviceError(
                f"{self.name} needs {blocks} blocks of {threads} threads to run at once, "
                f"but this GPU holds {most}"
            )


# For a build that is small enough to keep, and is asked for at every call.
cached_kernel = functools.cache(Kernel)


def sm_count(device: torch.device) -> int:
    return card_of(device).sms


def architecture_of(device: torch.device) -> Architecture:
    return card_of(device).architecture


@functools.lru_cache(maxsize=1024)
def _launch_config(
    blocks: tuple[int, ...], threads: int, shared_bytes: int, stream: int, cooperative: bool, early: bool
) -> Any:
    cuda = driver()
    config, together, overlap = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    together.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    together.value.cooperative = overlap.value.programmaticStreamSerializationAllowed = 1
    config.attrs = attributes = [together] * cooperative + [overlap] * early
    config.numAttrs = len(attributes)
    return config


def _as_value(argument: Argument) -> Value:
    if argument is None:
        return ctypes.c_void_p()
    if isinstance(argument, torch.Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return argument


@functools.cache
def _primary_context(device: int) -> Any:
    cuda = driver()
    call(cuda.cuInit, 0)
    return call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, device))


@contextmanager
def entered(device: int) -> Iterator[None]:
    """A new thread has no context until torch needs one there, and another may be on a different GPU."""
    cuda = driver()
    call(cuda.cuCtxPushCurrent, _primary_context(device))
    try:
        yield
    finally:
        call(cuda.cuCtxPopCurrent)


@functools.cache
def _load(image: bytes, name: str, shared_bytes: int, device: int) -> Any:
    """Modules stay loaded: a queued launch or a captured graph may outlive its Kernel."""
    cuda = driver()
    with entered(device):
        most = device_attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        if shared_bytes > most:
            raise DeviceError(f"{name} needs {shared_bytes} bytes of shared memory, but an SM has {most}")
        function = call(cuda.cuModuleGetFunction, call(cuda.cuModuleLoadData, image), name.encode())
        if shared_bytes:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
    return function


@functools.cache
def _resident_blocks(function: int, threads: int, shared_bytes: int, device: int) -> int:
    per_sm = call(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, shared_bytes)
    return int(per_sm) * device_attribute(device, "MULTIPROCESSOR_COUNT")
