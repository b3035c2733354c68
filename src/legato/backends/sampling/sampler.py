"""The twin of kernels/decode/sampling/{logits,filter}.cuh: it samples by the same float32 steps."""

import math

import torch
from torch import Tensor

from legato.backends.protocol import (
    SampledToken,
    SamplingMetadata,
    SequenceInput,
    none_allowed,
    not_finite,
)
from legato.backends.sampling.logprobs import score_tokens
from legato.backends.sampling.masks import WORD_BITS
from legato.backends.sampling.noise import gumbel_noise

_FLOAT32_MAX = torch.finfo(torch.float32).max
_OUT_OF_REACH = 27.0  # the noise spans less, so a token further below the top never wins and has no mass


def sample(logits: Tensor, seq: SequenceInput, position: int) -> SampledToken:
    """Sample from float32 [vocab] logits. They follow the last of `seq.token_ids`, fed at `position`."""
    sampling = seq.sampling
    logits = logits[: sampling.vocab_limit]
    if not all(map(math.isfinite, torch.stack(torch.aminmax(logits)).tolist())):
        return not_finite(position)
    adjusted = adjust(logits, seq, position)
    top, token = adjusted.max(0)
    if top == -math.inf:
        return none_allowed(position)
    inverse = 1 / sampling.temperature if sampling.temperature else math.inf
    greedy = inverse * max(1.0, abs(float(top))) > _FLOAT32_MAX  # or so cold that it would overflow
    if not greedy:
        adjusted *= inverse
        token = _filtered_sample(adjusted, sampling, position)
    if sampling.logprobs is None:
        return SampledToken(int(token))
    kept = None
    if sampling.processed_logprobs:
        logits, kept = adjusted, adjusted > -math.inf
        if sampling.filtered and not greedy:
            kept &= _passing_filters(adjusted, sampling)
            kept[token] = True  # whatever the rounding at the edge of the nucleus
    return score_tokens(
        logits[None], [int(token)], sampling.logprobs, position, sampling.logprob_token_ids, kept
    )[0]


def adjust(logits: Tensor, seq: SequenceInput, position: int) -> Tensor:
    """The logits after the bias and the penalties, with -inf for the tokens that are ruled out."""
    sampling, logits = seq.sampling, logits.clone()
    if biases := {token: bias for token, bias in sampling.logit_bias.items() if token < len(logits)}:
        logits[[*biases]] += logits.new_tensor([*biases.values()])
    if sampling.penalized:
        _penalize(logits, seq)
    if position < sampling.min_position:
        logits[[token for token in sampling.stop_tokens if token < len(logits)]] = -math.inf
    if seq.mask:
        logits.masked_fill_(~_allowed(seq.mask(()).to(logits.device), len(logits)), -math.inf)
    return logits


def _penalize(logits: Tensor, seq: SequenceInput) -> None:
    sampling = seq.sampling
    history = torch.tensor(seq.token_ids, dtype=torch.int64, device=logits.device)
    seen, reply = torch.unique(history[history < len(logits)]), history[seq.prompt_length :]
    counts = torch.bincount(reply, minlength=len(logits))[seen].float()
    values = logits[seen]
    values = torch.where(
        values > 0, values * (1 / sampling.repetition_penalty), values * sampling.repetition_penalty
    )
    logits[seen] = values - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()


def _allowed(words: Tensor, vocab: int) -> Tensor:
    """Tokens beyond a short mask are ruled out."""
    bits = ((words[:, None] >> torch.arange(WORD_BITS, device=words.device)) & 1).flatten()[:vocab]
    return torch.cat((bits, bits.new_zeros(vocab - len(bits)))).bool()


def _filtered_sample(keys: Tensor, sampling: SamplingMetadata, position: int) -> Tensor:
    """A sample from the softmax of `keys`. Each filter sees what the one before left."""
    top = keys.max()
    floor = top + max(math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf, -_OUT_OF_REACH)
    if 0 < sampling.top_k < len(keys):
        floor = torch.maximum(floor, keys.topk(sampling.top_k).values[-1])
    tokens = (keys >= floor).nonzero()[:, 0]
    if 0 < sampling.top_k < len(tokens):  # the last place is tied
        tokens = tokens[keys[tokens].argsort(descending=True, stable=True)[: sampling.top_k]].sort().values
    keys = keys[tokens]
    scores = keys + gumbel_noise(sampling.seed, position, tokens)
    winner = scores.argmax()
    if sampling.top_p < 1:
        masses = (keys - top).exp().double()
        nucleus = sampling.top_p * masses.sum()
        # No sort: if too much mass lies above the winner, the best of the tokens above it is next.
        while (above := _outranking(keys, winner)).any() and masses[above].sum() >= nucleus:
            tokens, keys, scores, masses = tokens[above], keys[above], scores[above], masses[above]
            winner = scores.argmax()
    return tokens[winner]


def _passing_filters(keys: Tensor, sampling: SamplingMetadata) -> Tensor:
    """All the tokens that the filters leave, which sampling alone never needs to know."""
    values, tokens = keys.sort(descending=True, stable=True)
    count = int((values >= values[0] + math.log(sampling.min_p)).sum()) if sampling.min_p > 0 else len(keys)
    count = min(count, sampling.top_k or count)
    if sampling.top_p < 1:
        masses = (values[:count] - values[0]).exp().double().cumsum(0)
        count = 1 + int((masses[:-1] < sampling.top_p * masses[-1]).sum())
    return torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, tokens[:count], True)


def _outranking(keys: Tensor, index: Tensor) -> Tensor:
    """Which keys rank above the one at `index`: the higher ones, and the equal ones before it."""
    return torch.cat((keys[:index] >= keys[index], keys[index:] > keys[index]))
