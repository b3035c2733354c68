"""Decides whether a public op runs its kernel or torch's operators, and says so when it is the latter."""

import functools
import logging

import torch

from legato.jit.probe import probe_gpu

_log = logging.getLogger("legato")


def runs_kernel(op: str, device: torch.device, refusal: str | None = None) -> bool:
    """`refusal` is why the kernel cannot take these inputs on any device. Each reason is logged once."""
    reason = _device_refusal(device) or refusal
    if reason:
        _announce(op, reason)
    return not reason


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the kernel needs a Hopper GPU, and the tensors are on {device}"
    return probe_gpu(device.index).kernel_refusal


@functools.cache
def _announce(op: str, reason: str) -> None:
    _log.warning(f"legato.ops.{op} falls back to slower torch operators: {reason}")
