"""A draft model's guesses, and the upkeep of its KV."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from legato.backends.protocol import Backend, Row, SequenceInput
from legato.engine.cache.pages import PagePool, pages_for
from legato.engine.decoder import feed
from legato.engine.sequence_group import Choice
from legato.errors import KernelError
from legato.plan.abi import PAGE_POSITIONS


class Drafter:
    """Its KV has the target's page ids, and lags behind the target's wherever it has not been drafting."""

    def __init__(self, backend: Backend, pool: PagePool, vocab: int, max_positions: int) -> None:
        self.backend = backend
        self.max_positions = max_positions
        self._filled = pool.draft_filled
        self._vocab = vocab

    def written(self, choice: Choice) -> int:
        """The leading tokens of `choice` whose KV the draft model has."""
        for index, page in enumerate(choice.table.pages):
            if self._filled[page] < PAGE_POSITIONS:
                return min(index * PAGE_POSITIONS + self._filled[page], choice.written)
        return choice.written

    def vouch(self, choice: Choice, start: int, end: int) -> None:
        """The KV from `start`, up to which it was right already, is right up to `end`."""
        for index in range(start // PAGE_POSITIONS, pages_for(end)):
            page, filled = choice.table.pages[index], min(end - index * PAGE_POSITIONS, PAGE_POSITIONS)
            self._filled[page] = max(self._filled[page], filled)

    def prefill(self, choice: Choice, start: int, end: int) -> None:
        self.backend.prefill(Row(start, choice.table.pages), self._readable(choice.token_ids[start:end]))
        self.vouch(choice, start, end)

    def close_gaps(self, choices: Sequence[Choice]) -> None:
        """Each lacks one token, as after a pass that accepted all. A step is far cheaper than a prefill."""
        # Those who share that page, through the prefix cache, write it once.
        writers = {each.table.pages[(each.written - 1) // PAGE_POSITIONS]: each for each in choices}.values()
        rows = [Row(choice.written - 1, choice.table.pages) for choice in writers]
        token_ids = self._readable([choice.token_ids[-2] for choice in writers])
        feed(self.backend, list(zip(rows, token_ids, strict=True)))
        for choice in writers:
            self.vouch(choice, choice.written - 1, choice.written)

    def draft(self, seqs: Sequence[SequenceInput], count: int, seconds: float | None) -> list[list[int]]:
        """Equally many for each: `count`, or fewer after a stop token. The last has no KV yet."""
        drafts: list[list[int]] = [[] for _ in seqs]
        own = [self._own(seq) for seq in seqs]
        with closing(self.backend.decode_batch(own, count, None, seconds)) as steps:
            for samples in steps:
                for tokens, sampled in zip(drafts, samples, strict=True):
                    if sampled.fault:
                        raise KernelError(sampled.fault)
                    tokens.append(sampled.token)
        return drafts

    def _own(self, seq: SequenceInput) -> SequenceInput:
        """The same seed gives the same noise, so where the two models agree they sample the same token."""
        sampling = replace(
            seq.sampling,
            vocab_limit=min(seq.sampling.vocab_limit, self._vocab),
            stop_tokens=[token for token in seq.sampling.stop_tokens if token < self._vocab],
            logit_bias={
                token: bias for token, bias in seq.sampling.logit_bias.items() if token < self._vocab
            },
            logprobs=None,
        )
        return replace(seq, token_ids=self._readable(seq.token_ids), sampling=sampling)

    def _readable(self, token_ids: Sequence[int]) -> Sequence[int]:
        """The target's vocabulary may be padded further. A wrong input can only spoil a guess."""
        if max(token_ids) < self._vocab:
            return token_ids
        return [token if token < self._vocab else 0 for token in token_ids]
