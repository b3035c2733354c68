"""Log-probabilities of the model's own logits: the twin of kernels/decode/sampling/logprobs.cuh."""

from collections.abc import Sequence

import torch
from torch import Tensor

from legato.backends.protocol import SampledToken, not_finite
from legato.plan.abi import MAX_LOGPROBS


def score_tokens(
    logits: Tensor, tokens: Sequence[int], top_n: int, position: int, named: Sequence[int] = ()
) -> list[SampledToken]:
    """Each token's logprob under its row of float32 logits, which follow inputs at `position` and on.

    A token beyond the logits has a logprob of -inf.
    """
    vocab = logits.shape[1]
    logprobs = logits.log_softmax(1)
    ids = torch.tensor([[token, *named] for token in tokens], device=logits.device)
    own = logprobs.gather(1, ids.clamp(max=vocab - 1)).masked_fill_(ids >= vocab, -torch.inf).tolist()
    leaders = _leaders(logits, min(top_n, vocab, MAX_LOGPROBS))
    leader_ids, leader_logprobs = leaders.tolist(), logprobs.gather(1, leaders).tolist()
    return [
        SampledToken(
            tokens[row],
            own[row][0],
            tuple(zip(leader_ids[row], leader_logprobs[row], strict=True)),
            named=tuple(zip(named, own[row][1:], strict=True)),
        )
        if finite
        else not_finite(position + row)
        for row, finite in enumerate(logits.isfinite().all(1).tolist())
    ]


def _leaders(logits: Tensor, count: int) -> Tensor:
    """The ids of each row's highest logits. Ties go to the lowest id, which `topk` alone does not promise."""
    bits = (logits + 0.0).view(torch.int32)  # the sum turns -0 into 0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = ordered.long().mul_(1 << 32).sub_(torch.arange(logits.shape[1], device=logits.device))
    return keys.topk(count).indices
