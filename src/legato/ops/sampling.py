"""Picks a token from logits, with the same noise as the kernel."""

import math

import torch
from torch import Tensor

from legato.backends.protocol import Draw
from legato.errors import KernelError

# The constants of splitmix64: its increment, and each (shift, multiplier) of its finaliser.
_GOLDEN = 0x9E3779B97F4A7C15
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))

_FLOAT32_MAX = torch.finfo(torch.float32).max
_NUCLEUS_GUESS = 1024  # most nuclei lie within this many tokens, which spares a sort of the vocabulary


def sample(
    logits: Tensor, draw: Draw, position: int, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> int:
    """Draw from float32 [vocab] logits. `position` is that of the token that was fed.

    The filters act after the temperature, in vLLM's order: min-p, top-k, top-p. Each sees what the one
    before it left, and keeps the tokens that tie with its last. A `top_k` below 1 keeps all.
    """
    logits = logits[: draw.vocab_limit]
    lowest, highest = torch.stack(torch.aminmax(logits)).tolist()
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise KernelError(f"the logits at position {position} are not finite")
    inverse = 1 / draw.temperature if draw.temperature else math.inf
    if inverse * max(1.0, -lowest, highest) > _FLOAT32_MAX:
        return int(logits.argmax())  # greedy, or so cold that the scores would overflow
    scores = logits * inverse
    if top_k > 0 or top_p < 1 or min_p > 0:
        tokens = (scores >= _cutoff(scores, top_k, top_p, min_p)).nonzero()[:, 0]
        scores = scores[tokens]
    else:
        tokens = torch.arange(len(scores), device=scores.device)
    return int(tokens[(scores + gumbel_noise(draw.seed, position, tokens)).argmax()])


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    """float32 noise for each int64 token id: the largest score plus noise is a draw from the softmax."""
    key = _mix(torch.tensor(_signed(seed + _GOLDEN)))
    key = _mix(key + _signed((position + 1) * _GOLDEN))
    bits = _shift_right(_mix((tokens + 1) * _signed(_GOLDEN) + int(key)), 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _cutoff(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The lowest score that passes every filter."""
    best = scores.max()
    cutoff = best + (math.log(min_p) if min_p > 0 else -math.inf)
    if 0 < top_k < len(scores):
        cutoff = torch.maximum(cutoff, scores.topk(top_k).values[-1])
    if top_p >= 1:
        return cutoff
    mass = top_p * (scores - best).exp().masked_fill_(scores < cutoff, 0).sum()
    for count in (min(_NUCLEUS_GUESS, len(scores)), len(scores)):
        leaders = scores.topk(count).values
        short_of_mass = int(((leaders - best).exp().cumsum(0) < mass).sum())
        if short_of_mass < count:
            return torch.maximum(cutoff, leaders[short_of_mass])
    return cutoff  # rounding left the total a hair below `mass`


# Torch has no arithmetic on uint64. Int64 wraps to the same bits, and differs only in its right shift.


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def _mix(words: Tensor) -> Tensor:
    for shift, multiplier in _MIX_ROUNDS:
        words = (words ^ _shift_right(words, shift)) * _signed(multiplier)
    return words
