"""Speculation on drafts that the backend looks up in each sequence's own text."""

from contextlib import closing
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from legato.backends.protocol import Backend, Lookup
from legato.backends.sampling.lookup import Matcher
from legato.engine.cache.manager import Allocation
from legato.engine.decoder import Decoder, Limits, Passes
from legato.engine.sequence import Sequence
from legato.engine.spec_decode.costs import Costs
from legato.engine.spec_decode.ngram_policy import NgramPolicy

_FIRST_REPLAY = 2  # reading a long prompt holds the interpreter, so it waits until a first token is out
_MOST_REPLAYED = 32  # a sequence that is further behind is read afresh
_MASK_SHARE = 0.6  # of a step: the host also has its tokens to deliver


@dataclass
class _Replay:
    matcher: Matcher
    streak: int = 0  # the latest tokens that were guessed right


class NgramDecoder(Decoder):
    """The host repeats the lookup while the kernel runs, and so learns what drafts are worth without any."""

    def __init__(self, backend: Backend, lookup: Lookup, costs: Costs, adaptive: bool = True) -> None:
        super().__init__(backend)
        self._adaptive = adaptive
        self._lookup = lookup
        self._costs = costs
        self._policy = NgramPolicy(costs, self._token_time)
        self._replays: WeakKeyDictionary[Sequence, _Replay] = WeakKeyDictionary()

    def prepare(self, seqs: int, scratch: Allocation) -> None:
        self.backend.prepare(seqs, speculative=True)

    def max_drafts(self, batch: list[Sequence], limits: Limits) -> int:
        return min(self._lookup.drafts, super().max_drafts(batch, limits))

    def _launch(self, batch: list[Sequence], limits: Limits) -> Passes:
        if not (max_drafts := self.max_drafts(batch, limits)) or not self._adaptive:
            return self._passes(batch, max_drafts, limits)
        if not any(seq in self._replays for seq in batch):
            self._policy = NgramPolicy(self._costs, self._token_time)
        policy = self._policy
        depth = policy.choose(len(batch), sum(seq.computed for seq in batch), max_drafts)
        until_switch = limits._replace(should_stop=lambda: policy.should_switch or limits.should_stop())
        return self._launch_at(depth, batch, until_switch)

    def _launch_at(self, depth: int, batch: list[Sequence], limits: Limits) -> Passes:
        with closing(self._passes(batch, depth, limits)) as passes:
            for outputs in passes:
                yield outputs
                for seq in batch:
                    self._replay(seq)

    def _passes(self, batch: list[Sequence], depth: int, limits: Limits) -> Passes:
        if not depth:
            return self._without_ngrams(batch, limits)
        inputs, lookup = [seq.to_input(whole_text=True) for seq in batch], self._lookup_for(batch, depth)
        return self._costs.timed(self.backend.speculate(inputs, lookup, *limits), batch, depth)

    def _without_ngrams(self, batch: list[Sequence], limits: Limits) -> Passes:
        return self._costs.timed(self._step_plainly(batch, limits), batch, 0)

    def _token_time(self, seqs: int, positions: int) -> float:
        """Of `_without_ngrams`."""
        return self._costs.step(seqs, positions)

    def _lookup_for(self, batch: list[Sequence], depth: int) -> Lookup:
        lookup = replace(self._lookup, drafts=depth)
        if self.backend.device.type == "cuda":  # any other backend waits for the host at no cost
            step = self._costs.step(len(batch), sum(seq.computed for seq in batch))
            lookup = replace(lookup, mask_seconds=_MASK_SHARE * step * 1e-6)
        return lookup

    def _replay(self, seq: Sequence) -> None:
        token_ids, replay = seq.token_ids, self._replays.get(seq)
        if seq.generated < _FIRST_REPLAY:
            return
        if replay is None or len(token_ids) - replay.matcher.length > _MOST_REPLAYED:
            replay = self._replays[seq] = _Replay(Matcher(token_ids[:-_FIRST_REPLAY], self._lookup))
        matcher, constraint = replay.matcher, seq.constraint
        for token in token_ids[matcher.length :]:
            index = matcher.length - seq.request.prompt_length
            right = token == matcher.guess or (constraint and constraint.was_fast_forwarded(index))
            replay.streak = replay.streak + 1 if right else 0
            matcher.append(token)
            self._policy.observe(replay.streak, matcher.guess is not None)
