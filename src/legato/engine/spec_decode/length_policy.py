"""Chooses how many drafts to ask of a draft model, by how its latest ones fared."""

import math
from collections.abc import Sequence

from legato.backends.protocol import StepOutput
from legato.engine.spec_decode.costs import Costs

# A probe starts as if so many drafts had been judged, and this share of them accepted.
_PRIOR_DRAFTS = 3.0
_PRIOR_RATE = 0.85
_DECAY = 0.85  # of the evidence, from one pass to the next

# After a probe that lost time, plain steps run until the loss is this share of them, and twice as many as
# the last time, within these bounds.
_PROBING_SHARE = 0.02
_MIN_COOLDOWN = 16
_MAX_COOLDOWN = 4096


class DraftLengthPolicy:
    """A draft is taken to be accepted at one rate, once those before it are. Only drafting measures it."""

    _accepted: float  # drafts of a mean sequence, with older passes counting for less
    _judged: float  # those, and the first rejected one of each pass
    _saved: float  # since the probe began

    def __init__(self, target: Costs, draft: Costs) -> None:
        self.cooldown = 0  # the plain steps before the next probe; the caller counts them down
        self._target = target
        self._draft = draft
        self._last_cooldown = 0
        self._times: list[float] = []  # of drafting and checking, by depth
        self._start_afresh()

    def choose(self, seqs: int, positions: int, max_drafts: int) -> int:
        """The depth of the next pass. 0 is plain decoding."""
        draft_step, launch = self._draft.step(seqs, positions), Costs.launch()
        self._times = [self._target.step(seqs, positions)] + [
            2 * launch + depth * draft_step + self._target.check(seqs, positions, depth, depth)
            for depth in range(1, max_drafts + 1)
        ]
        best = min(range(max_drafts + 1), key=self._time_a_token)
        if not best and self._probing:
            self.back_off()
        return best

    def repays(self, depth: int, prefills: Sequence[int], tokens_left: int) -> bool:
        """Whether the draft model's prefills of these lengths would be earned back."""
        gain = tokens_left * (self._times[0] - self._time_a_token(depth))
        return gain > sum(map(self._draft.prefill, prefills))

    def observe_prefill(self, tokens: int) -> None:
        self._saved -= self._draft.prefill(tokens)

    def observe(self, depth: int, outputs: Sequence[StepOutput]) -> None:
        accepted = sum(len(output.samples) - 1 for output in outputs) / len(outputs)
        rejections = sum(len(output.samples) <= output.drafted for output in outputs) / len(outputs)
        self._accepted = _DECAY * self._accepted + accepted
        self._judged = _DECAY * self._judged + accepted + rejections
        self._saved += (1 + accepted) * self._times[0] - self._times[depth]
        self._probing = True

    def back_off(self) -> None:
        repaid_in = math.ceil(-self._saved / (_PROBING_SHARE * self._times[0]))
        cooldown = 0 if self._saved > 0 else max(repaid_in, 2 * self._last_cooldown)
        self.cooldown = self._last_cooldown = min(max(cooldown, _MIN_COOLDOWN), _MAX_COOLDOWN)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._accepted = _PRIOR_RATE * _PRIOR_DRAFTS
        self._judged = _PRIOR_DRAFTS
        self._saved = 0.0
        self._probing = False

    def _time_a_token(self, depth: int) -> float:
        rate = self._accepted / self._judged
        return self._times[depth] / sum(rate**drafts for drafts in range(depth + 1))
