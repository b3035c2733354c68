"""A trained draft's guesses, on the torch executor: the twin of the kernel's draft passes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from legato.backends.protocol import SequenceInput
from legato.backends.sampling.sampler import sample
from legato.executor.chunk import Segment
from legato.executor.torch import Executor, Walk
from legato.model.draft_spec import AssistantSpec, BlockDraftSpec, DFlash2Spec

_NEVER = -1e30  # the logit of a token that may not be drafted; the sampler takes only finite ones


class TrainedDrafts:
    def __init__(self, executor: Executor) -> None:
        assert executor.graph.spec.draft
        self._executor = executor
        self._spec = spec = executor.graph.spec.draft
        self._tokens = torch.tensor(spec.tokens, device=executor.device) if spec.tokens else None
        self._clusters = None
        if isinstance(spec, AssistantSpec) and spec.clusters:
            self._clusters = torch.tensor(spec.cluster_tokens, device=executor.device).view(spec.clusters, -1)

    @torch.inference_mode()
    def draft(self, seq: SequenceInput, walk: Walk, count: int) -> tuple[list[int], Tensor]:
        """Up to `count` tokens after the last of `seq`, and their logits. `walk` is of the step that gave it.

        They are sampled with the noise of the tokens that they guess, so where the models agree they match.
        """
        seq, tokens, rows = replace(seq, mask=None), [seq.token_ids[-1]], []
        source = self._block if isinstance(self._spec, BlockDraftSpec) else self._chain
        for logits in source(seq, walk, count, tokens):
            rows.append(logits)
            now = seq.after(tokens[1:])
            if (sampled := sample(self._by_target_id(logits), now, now.row.position)).fault:
                break
            tokens.append(sampled.token)
        return tokens[1:], torch.stack(rows)

    def _chain(self, seq: SequenceInput, walk: Walk, count: int, tokens: Sequence[int]) -> Iterator[Tensor]:
        """`tokens` has the anchor, and gains each draft before the next one's logits are asked for."""
        spec = self._spec
        for index in range(count):
            row = seq.row.after(-1 if isinstance(spec, AssistantSpec) else index - 1)
            logits = self._executor.draft_pass(index, Segment(row, tokens[-1:]), walk)[0]
            if isinstance(spec, AssistantSpec) and self._clusters is not None:
                *_, shortlist, _ = self._executor.graph.passes[index]
                logits = _only(logits, self._clusters[walk.values[shortlist][0]].flatten())
            yield logits

    def _block(self, seq: SequenceInput, walk: Walk, count: int, tokens: Sequence[int]) -> Iterator[Tensor]:
        spec, draft_pass = self._spec, self._executor.draft_pass
        assert isinstance(spec, BlockDraftSpec)
        block = Segment(seq.row, [tokens[0], *[spec.mask_token] * (count - spec.from_anchor)])
        for index, logits in enumerate(draft_pass(0, block, walk)[-count:]):
            if isinstance(spec, DFlash2Spec):
                logits = _only(logits, logits.topk(spec.top_k).indices)
            if spec.has_markov_head:
                logits = logits + draft_pass(1 + index, Segment(seq.row, tokens[-1:]), walk)[0]
            yield logits

    def _by_target_id(self, logits: Tensor) -> Tensor:
        if self._tokens is None:
            return logits
        return logits.new_full([self._executor.graph.spec.vocab], _NEVER).index_copy_(0, self._tokens, logits)


def _only(logits: Tensor, tokens: Tensor) -> Tensor:
    return torch.full_like(logits, _NEVER).index_copy_(0, tokens, logits[tokens])
