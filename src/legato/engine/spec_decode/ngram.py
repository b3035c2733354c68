"""Speculation on drafts that the backend looks up in each sequence's own text."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from legato.backends.protocol import Backend, Lookup
from legato.backends.sampling.lookup import Matcher
from legato.engine.decoder import Decoder, Limits, Passes
from legato.engine.sequence_group import Choice
from legato.engine.spec_decode.costs import Costs
from legato.engine.spec_decode.limits import room_for_drafts
from legato.engine.spec_decode.ngram_policy import NgramPolicy

_FIRST_REPLAY = 2  # reading a long prompt holds the interpreter, so it waits until a first token is out
_MOST_REPLAYED = 32  # a sequence that is further behind is read afresh


@dataclass
class _Replay:
    matcher: Matcher
    streak: int = 0  # the latest tokens that were guessed right


class NgramDecoder(Decoder):
    """The host repeats the lookup while the kernel runs, and so learns what drafts are worth without any."""

    def __init__(self, backend: Backend, lookup: Lookup, costs: Costs) -> None:
        super().__init__(backend)
        self._lookup = lookup
        self._costs = costs
        self._hindsight = NgramPolicy(costs)
        self._replays: WeakKeyDictionary[Choice, _Replay] = WeakKeyDictionary()

    def prepare(self, seqs: int, spare_pages: Sequence[int]) -> None:
        self.backend.prepare(seqs, speculative=True)

    def launch(self, batch: Sequence[Choice], limits: Limits) -> Passes:
        most = min(self._lookup.drafts, room_for_drafts(batch, limits, self.backend.max_rows))
        if not most:
            yield from super().launch(batch, limits)
            return
        if not any(choice in self._replays for choice in batch):
            self._hindsight = NgramPolicy(self._costs)
        hindsight = self._hindsight
        depth = hindsight.choose(len(batch), sum(choice.written for choice in batch), most)
        until_outrun = limits._replace(should_stop=lambda: hindsight.outrun or limits.should_stop())
        with closing(self._passes(batch, depth, until_outrun)) as passes:
            for runs in passes:
                yield runs
                for choice in batch:
                    self._replay(choice)

    def _passes(self, batch: Sequence[Choice], depth: int, limits: Limits) -> Passes:
        if not depth:
            return super().launch(batch, limits)
        seqs = [choice.to_input(whole_text=True) for choice in batch]
        return self.backend.speculate(seqs, replace(self._lookup, drafts=depth), *limits)

    def _replay(self, choice: Choice) -> None:
        token_ids, replay = choice.token_ids, self._replays.get(choice)
        if choice.generated < _FIRST_REPLAY:
            return
        if replay is None or len(token_ids) - replay.matcher.length > _MOST_REPLAYED:
            replay = self._replays[choice] = _Replay(Matcher(token_ids[:-_FIRST_REPLAY], self._lookup))
        matcher = replay.matcher
        for token in token_ids[matcher.length :]:
            replay.streak = replay.streak + 1 if token == matcher.guess else 0
            matcher.append(token)
            self._hindsight.observe(replay.streak, matcher.guess is not None)
