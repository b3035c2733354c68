"""Speculation on the drafts of a second, smaller model."""

import logging
from collections.abc import Sequence
from contextlib import closing

from legato.backends.protocol import Backend
from legato.engine.decoder import Decoder, Limits, Passes, trial_run
from legato.engine.memory import explain_out_of_memory
from legato.engine.pacing import Pacing
from legato.engine.sequence_group import Choice
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.limits import room_for_drafts
from legato.errors import DeviceError, KernelError
from legato.plan.abi import PAGE_POSITIONS

_log = logging.getLogger("legato")

_STEPS_BETWEEN_CHUNKS = 2  # of the draft model's prefill


class DraftModelDecoder(Decoder):
    """A pass is a launch of the draft model, and then one of the target."""

    def __init__(
        self, backend: Backend, drafter: Drafter, most: int, forecast: DraftLengthPolicy, pacing: Pacing
    ) -> None:
        super().__init__(backend)
        self._drafter = drafter
        self._most = most
        self._forecast = forecast
        self._pacing = pacing

    def prepare(self, seqs: int, spare_pages: Sequence[int]) -> None:
        self.backend.prepare(seqs, speculative=True)
        self._drafter.backend.prepare(min(seqs, max(1, self.backend.max_rows // 2)))
        trial_run(self._drafter.backend, spare_pages)

    def launch(self, batch: Sequence[Choice], limits: Limits) -> Passes:
        forecast, most = self._forecast, self._room(batch, limits)
        positions = sum(choice.written for choice in batch)
        depth = forecast.choose(len(batch), positions, most) if most and not forecast.rest else 0
        if not depth:
            return self._plain(batch, limits, forecast.rest or limits.tokens)
        gaps = {choice: choice.written - self._drafter.written(choice) for choice in batch}
        prefills = [gap for gap in gaps.values() if gap > 1]
        if not forecast.repays(depth, prefills, max(choice.tokens_left for choice in batch)):
            return self._plain(batch, limits, limits.tokens)
        if not all(choice.generated for choice in batch):
            return self._plain(batch, limits, 1)  # a first token never waits for the draft model
        try:
            with explain_out_of_memory("running the draft model"):
                if not self._catch_up([choice for choice in batch if gaps[choice]]):
                    return self._plain(batch, limits, _STEPS_BETWEEN_CHUNKS)
                drafts = self._drafter.draft([choice.to_input() for choice in batch], depth, limits.seconds)
        except (DeviceError, KernelError) as error:
            _log.warning(f"decoding without drafts for a while, as the draft model failed: {error}")
            forecast.back_off()
            return self._plain(batch, limits, forecast.rest)
        return self._check(batch, drafts)

    def _room(self, batch: Sequence[Choice], limits: Limits) -> int:
        if len(batch) > self._drafter.backend.max_rows:
            return 0
        context_left = self._drafter.max_positions - max(choice.written for choice in batch)
        rows = room_for_drafts(batch, limits, self.backend.max_rows)
        return max(0, min(self._most, rows, limits.tokens - 1, context_left))

    def _plain(self, batch: Sequence[Choice], limits: Limits, steps: int) -> Passes:
        with closing(super().launch(batch, limits._replace(tokens=min(limits.tokens, steps)))) as passes:
            for runs in passes:
                self._forecast.rest = max(0, self._forecast.rest - 1)
                yield runs

    def _catch_up(self, behind: Sequence[Choice]) -> bool:
        """False if a long text remains: like a prompt, it is prefilled in chunks while the streams move."""
        drafter, pacing, one_short = self._drafter, self._pacing, []
        work = float(pacing.among_streams)
        for choice in behind:
            start = drafter.written(choice)  # a member before it may have filled pages that they share
            if choice.written - start == 1:
                one_short.append(choice)
            elif start < choice.written:
                if work <= 0:
                    return False
                end = min(choice.written, start + max(pacing.tokens(work, start), PAGE_POSITIONS))
                drafter.prefill(choice, start, end)
                self._forecast.observe_prefill(end - start)
                work -= pacing.work(end - start, start)
                if end < choice.written:
                    return False
        if one_short:
            drafter.close_gaps(one_short)
        return True

    def _check(self, batch: Sequence[Choice], drafts: list[list[int]]) -> Passes:
        seqs, depth = [choice.to_input() for choice in batch], len(drafts[0])
        with closing(self.backend.speculate(seqs, drafts, depth + 1)) as passes:
            runs = next(passes)
        for choice, run in zip(batch, runs, strict=True):
            self._drafter.vouch(choice, choice.written, choice.written + min(depth, len(run.samples)))
        self._forecast.observe(depth, runs)
        yield runs
