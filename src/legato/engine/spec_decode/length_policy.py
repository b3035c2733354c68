"""Chooses how many drafts to ask of a draft model, by how its latest ones fared."""

import math
from collections.abc import Sequence

from legato.backends.protocol import StepOutput
from legato.engine.spec_decode.costs import Costs

# A probe starts as if so many drafts had been judged, and this share of them accepted.
_HOPED_DRAFTS = 3.0
_HOPED_RATE = 0.85
_MEMORY = 0.85  # of the evidence, from one pass to the next

# After a probe that lost time, plain steps run until the loss is this share of them, and twice as many as
# the last time, within these bounds.
_PROBING_SHARE = 0.02
_SHORTEST_REST = 16
_LONGEST_REST = 4096


class DraftLengthPolicy:
    """A draft is taken to be accepted at one rate, once those before it are. Only drafting measures it."""

    _accepted: float  # drafts of a mean member, with older passes counting for less
    _judged: float  # those, and the first rejected one of each pass
    _saved: float  # since the probe began

    def __init__(self, target: Costs, draft: Costs) -> None:
        self.rest = 0  # the plain steps before the next probe; the caller counts them down
        self._target = target
        self._draft = draft
        self._last_rest = 0
        self._prices: list[float] = []  # of drafting and checking, by depth
        self._start_afresh()

    def choose(self, seqs: int, positions: int, most: int) -> int:
        """The depth of the next pass. 0 is plain decoding."""
        draft_step, launch = self._draft.step(seqs, positions), Costs.launch()
        self._prices = [self._target.step(seqs, positions)] + [
            2 * launch + depth * draft_step + self._target.check(seqs, positions, depth, depth)
            for depth in range(1, most + 1)
        ]
        best = min(range(most + 1), key=self._time_a_token)
        if not best and self._probing:
            self.back_off()
        return best

    def repays(self, depth: int, prefills: Sequence[int], tokens_left: int) -> bool:
        """Whether the draft model's prefills of these lengths would be earned back."""
        gain = tokens_left * (self._prices[0] - self._time_a_token(depth))
        return gain > sum(map(self._draft.prefill, prefills))

    def observe_prefill(self, tokens: int) -> None:
        self._saved -= self._draft.prefill(tokens)

    def observe(self, depth: int, runs: Sequence[StepOutput]) -> None:
        accepted = sum(len(run.samples) - 1 for run in runs) / len(runs)
        rejections = sum(len(run.samples) <= run.drafted for run in runs) / len(runs)
        self._accepted = _MEMORY * self._accepted + accepted
        self._judged = _MEMORY * self._judged + accepted + rejections
        self._saved += (1 + accepted) * self._prices[0] - self._prices[depth]
        self._probing = True

    def back_off(self) -> None:
        repaid_in = math.ceil(-self._saved / (_PROBING_SHARE * self._prices[0]))
        rest = 0 if self._saved > 0 else max(repaid_in, 2 * self._last_rest)
        self.rest = self._last_rest = min(max(rest, _SHORTEST_REST), _LONGEST_REST)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._accepted = _HOPED_RATE * _HOPED_DRAFTS
        self._judged = _HOPED_DRAFTS
        self._saved = 0.0
        self._probing = False

    def _time_a_token(self, depth: int) -> float:
        rate = self._accepted / self._judged
        return self._prices[depth] / sum(rate**drafts for drafts in range(depth + 1))
