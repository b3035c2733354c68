"""A draft model's guesses, and the upkeep of its state."""

from array import array
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from legato.backends.protocol import Backend, SequenceInput
from legato.engine.cache.manager import Allocation, CacheManager
from legato.engine.cache.pages import pages_for
from legato.engine.decoder import feed
from legato.engine.sequence import Sequence
from legato.errors import KernelError
from legato.plan.abi import PAGE_POSITIONS


class Prefilled(NamedTuple):
    """A text in the cache that is no running sequence."""

    allocation: Allocation
    token_ids: "array[int]"
    computed: int


class Drafter:
    """Its state has the target's pages and slots, and lags behind wherever it has not been drafting."""

    def __init__(self, backend: Backend, cache: CacheManager, vocab: int, max_positions: int) -> None:
        self.backend = backend
        self.max_positions = max_positions
        self._kv = cache.kv
        self._filled = cache.kv.draft_filled
        self._vocab = vocab
        cache.attach(backend)
        self._recurrent = cache.recurrent if cache.recurrent and backend.graph.recurrent_states else None

    def computed(self, seq: Sequence | Prefilled) -> int:
        """The leading tokens of `seq` from which the draft model can go on."""
        filled = self._kv_filled(seq)
        if not self._recurrent:
            return filled
        reached = self._recurrent.draft_computed[seq.allocation.row(0).slot]
        return reached if reached <= filled else 0

    def commit(self, seq: Sequence | Prefilled, start: int, end: int) -> None:
        """The state from `start`, up to which it was right already, is right up to `end`."""
        for index in range(start // PAGE_POSITIONS, pages_for(end)):
            page, filled = self._pages(seq)[index], min(end - index * PAGE_POSITIONS, PAGE_POSITIONS)
            self._filled[page] = max(self._filled[page], filled)
        self._reach(seq.allocation.row(0).slot, end)

    def prefill(self, seq: Sequence | Prefilled, start: int, end: int) -> None:
        """It fills in its part of the snapshots that the target took there."""
        row = seq.allocation.for_draft().row(start)
        if pool := self._recurrent:
            row = replace(row, snapshots=pool.draft_snapshots(seq.allocation.tables[pool], start, end))
        self._reach(row.slot, 0)  # a failure may leave its layers at different positions
        self.backend.prefill(row, self._readable(seq.token_ids[start:end].tolist()))
        self.commit(seq, start, end)
        for position, slot in row.snapshots:
            self._reach(slot, position)

    def close_gaps(self, seqs: list[Sequence]) -> None:
        """Each lacks one token, as after a pass that accepted all. A step is far cheaper than a prefill."""
        # Those who share that page, through the prefix cache, write it once.
        writers = {self._pages(seq)[(seq.computed - 1) // PAGE_POSITIONS]: seq for seq in seqs}.values()
        rows = [seq.allocation.for_draft().row(seq.computed - 1) for seq in writers]
        token_ids = self._readable([seq.token_ids[-2] for seq in writers])
        feed(self.backend, list(zip(rows, token_ids, strict=True)))
        for seq in writers:
            self.commit(seq, seq.computed - 1, seq.computed)
        if self._recurrent and (others := [seq for seq in seqs if seq not in writers]):  # each has its own
            self.close_gaps(others)

    def draft(self, batch: list[Sequence], count: int, seconds: float | None) -> list[list[int]]:
        """Equally many for each: `count`, or fewer after a stop token. The last has no KV yet."""
        drafts: list[list[int]] = [[] for _ in batch]
        inputs = [self._in_own_vocab(seq.to_input()) for seq in batch]
        with closing(self.backend.decode_batch(inputs, count, None, seconds)) as steps:
            for samples in steps:
                for tokens, sampled in zip(drafts, samples, strict=True):
                    if sampled.fault:
                        raise KernelError(sampled.fault)
                    tokens.append(sampled.token)
        return drafts

    def _kv_filled(self, seq: Sequence | Prefilled) -> int:
        for index, page in enumerate(self._pages(seq)):
            if self._filled[page] < PAGE_POSITIONS:
                return min(index * PAGE_POSITIONS + self._filled[page], seq.computed)
        return seq.computed

    def _reach(self, slot: int, position: int) -> None:
        if self._recurrent:
            self._recurrent.draft_computed[slot] = position

    def _pages(self, seq: Sequence | Prefilled) -> list[int]:
        return seq.allocation.tables[self._kv].ids

    def _in_own_vocab(self, target: SequenceInput) -> SequenceInput:
        """The same seed gives the same noise, so where the two models agree they sample the same token."""
        sampling, vocab = target.sampling, self._vocab
        sampling = replace(
            sampling,
            vocab_limit=min(sampling.vocab_limit, vocab),
            stop_tokens=[token for token in sampling.stop_tokens if token < vocab],
            logit_bias={token: bias for token, bias in sampling.logit_bias.items() if token < vocab},
            logprobs=None,
        )
        row = replace(target.row, window_pages=None, anchor=target.row.position)  # any draft may be rejected
        return replace(target, row=row, token_ids=self._readable(list(target.token_ids)), sampling=sampling)

    def _readable(self, token_ids: list[int]) -> list[int]:
        """The target's vocabulary may be padded further. A wrong input can only spoil a guess."""
        if max(token_ids) < self._vocab:
            return token_ids
        return [token if token < self._vocab else 0 for token in token_ids]
