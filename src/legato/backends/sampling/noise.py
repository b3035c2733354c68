"""The sampling noise: the twin of kernels/decode/sampling/noise.cuh."""

import torch
from torch import Tensor

# The constants of splitmix64: its increment, and each (shift, multiplier) of its finaliser.
_GOLDEN = 0x9E3779B97F4A7C15
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    """float32 noise for each int64 token id: the largest score plus noise is a sample from the softmax."""
    key = _mix(torch.tensor(_signed(seed + _GOLDEN)))
    key = _mix(key + _signed((position + 1) * _GOLDEN))
    bits = _shift_right(_mix((tokens + 1) * _signed(_GOLDEN) + int(key)), 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


# Torch has no arithmetic on uint64. Int64 wraps to the same bits, and differs only in its right shift.


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def _mix(words: Tensor) -> Tensor:
    for shift, multiplier in _MIX_ROUNDS:
        words = (words ^ _shift_right(words, shift)) * _signed(multiplier)
    return words
