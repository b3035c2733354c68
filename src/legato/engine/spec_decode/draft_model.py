"""Speculation on the drafts of a second, smaller model."""

import logging
from array import array
from collections.abc import Callable
from contextlib import closing

from legato.backends.protocol import Backend
from legato.engine.cache.manager import Allocation
from legato.engine.decoder import Decoder, Limits, Passes, trial_run
from legato.engine.memory import explain_out_of_memory
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.sequence import Sequence
from legato.engine.spec_decode.drafter import Drafter, Prefilled
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.errors import DeviceError, KernelError

_log = logging.getLogger("legato")

_STEPS_BETWEEN_CHUNKS = 2  # of the draft model's prefill


class DraftModelDecoder(Decoder):
    """A pass is a launch of the draft model, and then one of the target."""

    can_follow_prefill = False

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter,
        max_drafts: int,
        policy: DraftLengthPolicy,
        budget: PrefillBudget,
    ) -> None:
        super().__init__(backend)
        self.backends.append(drafter.backend)
        self._drafter = drafter
        self._configured_drafts = max_drafts
        self._policy = policy
        self._budget = budget

    def prepare(self, seqs: int, scratch: Allocation) -> None:
        self.backend.prepare(seqs, speculative=True)
        self._drafter.backend.prepare(min(seqs, max(1, self.backend.max_rows // 2)))
        trial_run(self._drafter.backend, scratch.for_draft())

    def _launch(self, batch: list[Sequence], limits: Limits) -> Passes:
        policy, max_drafts = self._policy, self.max_drafts(batch, limits)
        positions = sum(seq.computed for seq in batch)
        depth = policy.choose(len(batch), positions, max_drafts) if max_drafts and not policy.cooldown else 0
        if not depth:
            return self._plain(batch, limits, policy.cooldown or limits.tokens)
        gaps = {seq: seq.computed - self._drafter.computed(seq) for seq in batch}
        prefills = [gap for gap in gaps.values() if gap > 1]
        if not policy.repays(depth, prefills, max(seq.tokens_left for seq in batch)):
            return self._plain(batch, limits, limits.tokens)
        try:
            with explain_out_of_memory("running the draft model"):
                if not self._catch_up([seq for seq in batch if gaps[seq]]):
                    return self._plain(batch, limits, _STEPS_BETWEEN_CHUNKS)
                stop_timer = policy.timer(len(batch), positions, depth)
                drafts = self._drafter.draft(batch, depth, limits.seconds)
        except (DeviceError, KernelError) as error:
            _log.warning(f"decoding without drafts for a while, as the draft model failed: {error}")
            policy.back_off()
            return self._plain(batch, limits, policy.cooldown)
        return self._check(batch, drafts, stop_timer)

    def prefill_drafter(self, allocation: Allocation, token_ids: "array[int]", work: float) -> bool:
        text = Prefilled(allocation, token_ids, len(token_ids))
        if text.computed >= self._drafter.max_positions or self._policy.cooldown:
            return False
        if (start := self._drafter.computed(text)) < text.computed:
            end = min(text.computed, start + self._budget.chunk(work, start))
            self._drafter.prefill(text, start, end)
        return start < text.computed

    def max_drafts(self, batch: list[Sequence], limits: Limits) -> int:
        if len(batch) > self._drafter.backend.max_rows:
            return 0
        context_left = self._drafter.max_positions - max(seq.computed for seq in batch)
        rows = super().max_drafts(batch, limits)
        return max(0, min(self._configured_drafts, rows, limits.tokens - 1, context_left))

    def _plain(self, batch: list[Sequence], limits: Limits, steps: int) -> Passes:
        launch = self._step_plainly(batch, limits._replace(tokens=min(limits.tokens, steps)))
        return self._policy.cooling(self._policy.target.timed(launch, batch, 0))

    def _catch_up(self, behind: list[Sequence]) -> bool:
        """False if a long text remains: like a prompt, it is prefilled in chunks between decode steps."""
        drafter, budget, one_short = self._drafter, self._budget, []
        work = float(budget.while_decoding)
        for seq in behind:
            start = drafter.computed(seq)  # a sequence before it may have filled pages that they share
            if seq.computed - start == 1:
                one_short.append(seq)
            elif start < seq.computed:
                if work <= 0:
                    return False
                end = min(seq.computed, start + budget.chunk(work, start))
                drafter.prefill(seq, start, end)
                self._policy.observe_prefill(end - start)
                work -= budget.per_call + budget.work(end - start, start)
                if end < seq.computed:
                    return False
        if one_short:
            drafter.close_gaps(one_short)
        return True

    def _check(
        self, batch: list[Sequence], drafts: list[list[int]], stop_timer: Callable[[], None]
    ) -> Passes:
        inputs, depth = [seq.to_input() for seq in batch], len(drafts[0])
        with closing(self.backend.speculate(inputs, drafts, depth + 1)) as passes:
            outputs = next(passes)
        stop_timer()
        for seq, output in zip(batch, outputs, strict=True):
            self._drafter.commit(seq, seq.computed, seq.computed + min(depth, len(output.samples)))
        self._policy.observe(depth, outputs)
        yield outputs
