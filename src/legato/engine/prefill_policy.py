"""Which prompts share the next pass of prefill, and how many tokens of each."""

from collections.abc import Iterable

from legato.engine.prefill_budget import PrefillBudget
from legato.engine.priority import outranks
from legato.engine.sequence import Sequence
from legato.plan.abi import PAGE_POSITIONS

Pass = dict[Sequence, int]

_PASSING_SHARE = 1 / 4  # a prompt passes one that has four times its work left, or more
_LONE_ARRIVALS = 16  # once so many in a row have found the engine idle, it takes itself to have one caller


class PrefillPolicy:
    """The first in the queue goes first, except that far shorter prompts pass it unless it outranks them.

    Once those have had a turn's work, it gets the next pass. So it is never starved.
    """

    def __init__(self, budget: PrefillBudget) -> None:
        self._budget = budget
        self._passed = 0.0  # the work that has passed the first in the queue since its last chunk
        self._lone_arrivals = _LONE_ARRIVALS

    def note_arrival(self, in_company: bool) -> None:
        """A middling prompt is a little faster uncut, but whoever arrives meanwhile waits for all of it."""
        self._lone_arrivals = 0 if in_company else self._lone_arrivals + 1

    def next_pass(self, queue: list[Sequence], work: float, turn: float, idle: bool) -> Pass:
        """Of those in prefill, with `work` left of a `turn`. The first pass of a turn is never empty."""
        first, others = queue[0], [seq for seq in queue[1:] if not seq.prefills_alone]
        left = self._left(first)
        is_long = left > turn / 2 or first.computed > first.allocation.cached_tokens
        if is_long and self._passed < turn:  # sharing a shorter one's pass costs less
            equals = (seq for seq in others if not outranks(first, seq))
            if passing := self._whole((s for s in equals if self._left(s) <= left * _PASSING_SHARE), work):
                self._passed += self.work(passing)
                return passing
        if left > work and work < turn:
            return {}  # a scrap of a turn is not worth a pass over the weights
        self._passed = 0
        alone = idle and self._lone_arrivals >= _LONE_ARRIVALS
        if left > work and alone and first.prefill_length <= self._budget.uncut:
            return {first: first.prefill_left}
        if left > work:
            return {first: min(first.prefill_left, self._budget.chunk(work, first.computed))}
        if first.prefills_alone:
            return {first: first.prefill_left}
        counts = self._whole([first, *others], work)
        # A piece of the next prompt fills the pass up, unless that would more than double these ones' wait.
        work -= self.work(counts) - self._budget.per_call
        cut = next((seq for seq in others if seq not in counts), None)
        if cut and self._budget.work(PAGE_POSITIONS, cut.computed) <= work <= turn / 2:
            counts[cut] = self._budget.chunk(work, cut.computed)
        return counts

    def waits_for_prefix(self, seq: Sequence, queue: list[Sequence]) -> bool:
        """Whether it should let one of those in prefill compute its next page.

        It does not wait for a far longer prompt whose own turn has not come.
        """
        return any(
            not outranks(seq, other)
            and not other.scoring
            and seq.needs_next_page_of(other)
            and (other is queue[0] or seq.prefill_length > other.prefill_length * _PASSING_SHARE)
            for other in queue
        )

    def work(self, counts: Pass) -> float:
        budget = self._budget
        return budget.per_call + sum(budget.work(count, seq.computed) for seq, count in counts.items())

    def _left(self, seq: Sequence) -> float:
        return self._budget.work(seq.prefill_left, seq.computed)

    def _whole(self, seqs: Iterable[Sequence], work: float) -> Pass:
        """Those that `work` can finish, in order."""
        counts = {}
        for seq in seqs:
            if (left := self._left(seq)) <= work:
                counts[seq], work = seq.prefill_left, work - left
        return counts
