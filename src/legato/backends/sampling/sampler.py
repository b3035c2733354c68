"""Picks a token from logits: the twin of kernels/decode/{logits,filter}.cuh, in the same float32 steps."""

import math

import torch
from torch import Tensor

from legato.backends.protocol import Draw, Member, Pick, Row, none_allowed, not_finite
from legato.backends.sampling.logprobs import score_tokens
from legato.backends.sampling.noise import gumbel_noise
from legato.errors import KernelError

_FLOAT32_MAX = torch.finfo(torch.float32).max
_OUT_OF_REACH = 27.0  # the noise spans less, so a token further below the top never wins and has no mass
_MASK_WORD_BITS = 32


def pick(logits: Tensor, member: Member, position: int) -> Pick:
    """Draw from float32 [vocab] logits. They follow the last of `member.token_ids`, fed at `position`."""
    draw = member.draw
    logits = logits[: draw.vocab_limit]
    if not all(map(math.isfinite, torch.stack(torch.aminmax(logits)).tolist())):
        return not_finite(position)
    adjusted = adjust(logits, member, position)
    top, token = adjusted.max(0)
    if top == -math.inf:
        return none_allowed(position)
    inverse = 1 / draw.temperature if draw.temperature else math.inf
    if inverse * max(1.0, abs(float(top))) <= _FLOAT32_MAX:  # else greedy, or so cold that it would overflow
        token = _filtered_draw(adjusted * inverse, draw, position)
    if draw.logprobs is None:
        return Pick(int(token))
    return score_tokens(logits[None], [int(token)], draw.logprobs, position, draw.logprob_token_ids)[0]


def sample(logits: Tensor, draw: Draw, position: int) -> int:
    """The token that `pick` gives a sequence with no history and no mask. A fault is raised."""
    picked = pick(logits, Member(Row(position, ()), (), draw), position)
    if picked.fault:
        raise KernelError(picked.fault)
    return picked.token


def adjust(logits: Tensor, member: Member, position: int) -> Tensor:
    """The logits after the bias and the penalties, with -inf for the tokens that are ruled out."""
    draw, logits = member.draw, logits.clone()
    if biases := {token: bias for token, bias in draw.logit_bias.items() if token < len(logits)}:
        logits[[*biases]] += logits.new_tensor([*biases.values()])
    if draw.penalized:
        _penalize(logits, member)
    if position < draw.min_position:
        logits[[token for token in draw.stop_tokens if token < len(logits)]] = -math.inf
    if member.mask:
        logits.masked_fill_(~_allowed(member.mask().to(logits.device), len(logits)), -math.inf)
    return logits


def _penalize(logits: Tensor, member: Member) -> None:
    draw = member.draw
    history = torch.tensor(member.token_ids, dtype=torch.int64, device=logits.device)
    seen, reply = torch.unique(history[history < len(logits)]), history[member.prompt_length :]
    counts = torch.bincount(reply, minlength=len(logits))[seen].float()
    values = logits[seen]
    values = torch.where(values > 0, values * (1 / draw.repetition_penalty), values * draw.repetition_penalty)
    logits[seen] = values - draw.frequency_penalty * counts - draw.presence_penalty * counts.sign()


def _allowed(words: Tensor, vocab: int) -> Tensor:
    """Tokens beyond a short mask are ruled out."""
    bits = ((words[:, None] >> torch.arange(_MASK_WORD_BITS, device=words.device)) & 1).flatten()[:vocab]
    return torch.cat((bits, bits.new_zeros(vocab - len(bits)))).bool()


def _filtered_draw(keys: Tensor, draw: Draw, position: int) -> Tensor:
    """A draw from the softmax of `keys`. Each filter sees what the one before left."""
    top = keys.max()
    floor = top + max(math.log(draw.min_p) if draw.min_p > 0 else -math.inf, -_OUT_OF_REACH)
    if 0 < draw.top_k < len(keys):
        floor = torch.maximum(floor, keys.topk(draw.top_k).values[-1])
    tokens = (keys >= floor).nonzero()[:, 0]
    if 0 < draw.top_k < len(tokens):  # the last place is tied
        tokens = tokens[keys[tokens].argsort(descending=True, stable=True)[: draw.top_k]].sort().values
    keys = keys[tokens]
    scores = keys + gumbel_noise(draw.seed, position, tokens)
    winner = scores.argmax()
    if draw.top_p < 1:
        masses = (keys - top).exp().double()
        nucleus = draw.top_p * masses.sum()
        # No sort: if too much mass lies above the winner, the best of the tokens above it is next.
        while (above := _outranking(keys, winner)).any() and masses[above].sum() >= nucleus:
            tokens, keys, scores, masses = tokens[above], keys[above], scores[above], masses[above]
            winner = scores.argmax()
    return tokens[winner]


def _outranking(keys: Tensor, index: Tensor) -> Tensor:
    """Which keys rank above the one at `index`: the higher ones, and the equal ones before it."""
    return torch.cat((keys[:index] >= keys[index], keys[index:] > keys[index]))
