"""Decides whether a public op runs its kernel or torch's operators, and says so when it is the latter."""

import functools
import logging

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from legato.errors import InputError
from legato.jit.probe import probe_gpu

DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # the kernels take only the first

_log = logging.getLogger("legato")


def runs_kernel(op: str, device: torch.device, refusal: str | None = None) -> bool:
    """`refusal` is why the kernel cannot take these inputs on any device. Each reason is logged once."""
    reason = device_refusal(device) or refusal
    if reason:
        _announce(op, reason)
    return not reason


def refuse_capture(op: str, device: torch.device) -> None:
    """For a fallback that reads its inputs on the host."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise InputError(
            f"a CUDA graph cannot capture the fallback of legato.ops.{op}, which waits for the GPU"
        )


def refuse_tangents(op: str, *inputs: Tensor | None) -> None:
    """Torch would silently take a custom op's forward-mode derivative to be zero."""
    duals = (unpack_dual(x) for x in inputs if x is not None)  # type: ignore[no-untyped-call]
    if any(dual.tangent is not None for dual in duals):
        raise InputError(f"legato.ops.{op} has no forward-mode derivative, such as torch.func.jvp takes")


def without_autocast(device: torch.device) -> torch.autocast:
    """The kernels ignore autocast, so their fallbacks must too."""
    return torch.autocast(device.type, enabled=False)


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the kernel needs an NVIDIA GPU, and the tensors are on {device}"
    return probe_gpu(device.index).kernel_refusal


@functools.cache
def _announce(op: str, reason: str) -> None:
    _log.warning(f"legato.ops.{op} falls back to slower torch operators: {reason}")
