"""Continuous batching: which sequences are admitted, prefilled, decoded or preempted next."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch

from legato.backends.protocol import StepOutput
from legato.config import EngineConfig
from legato.engine.cache.manager import Allocation, CacheManager
from legato.engine.decoder import Decoder, Limits
from legato.engine.memory import explain_out_of_memory
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.sequence import Sequence
from legato.engine.sequence_group import EventBuffer, SequenceGroup
from legato.errors import DeviceError

_LAUNCH_STEPS = 256  # a relaunch is then negligible; reserving further ahead would evict cached prefixes
_STEPS_BETWEEN_CHUNKS = 2
# With more sequences than a pass holds, a batch gives way after so many steps, or seconds if sooner.
_ROTATION_STEPS = 16
_ROTATION_SECONDS = 0.025


@dataclass
class Totals:
    retired: int = 0  # sequences that have left, for any reason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """Sequences start in order of arrival, and when the cache is full the youngest is preempted.

    The cache holds a whole context, so the oldest can always finish. Only one thread may call it.
    """

    def __init__(
        self, decoder: Decoder, cache: CacheManager, budget: PrefillBudget, config: EngineConfig
    ) -> None:
        self.decoder = decoder
        self.backend = decoder.backend
        self.cache = cache
        self.config = config
        self.events = EventBuffer()
        self.totals = Totals()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first; only the last may be in prefill
        self._decoding: deque[Sequence] = deque()  # in the order of their turns
        self._budget = budget

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, groups: Iterable[SequenceGroup]) -> None:
        for group in groups:
            self.waiting += (Sequence(group, index, self.events) for index in range(group.request.params.n))

    def step(self, interrupted: Callable[[], bool]) -> None:
        """Some prefill, then at least a token for all who decode. It hurries once `interrupted()`."""
        self._prefill_some()
        batches = -(-len(self._decoding) // self.backend.max_rows)
        steps, seconds = _LAUNCH_STEPS, self.config.max_launch_seconds
        if batches > 1:
            steps, seconds = _ROTATION_STEPS, min(seconds or _ROTATION_SECONDS, _ROTATION_SECONDS)
        if self._in_prefill():
            steps = _STEPS_BETWEEN_CHUNKS
        self.events.flush()
        for _ in range(batches):
            self._decode_next_batch(steps, seconds, interrupted)

    def sweep(self) -> None:
        """Drop every sequence that has finished, failed or been cancelled."""
        for seq in [seq for seq in self.running if not seq.active]:
            self._remove(seq)
            self.totals.retired += 1
        still_waiting = deque(seq for seq in self.waiting if seq.active)
        self.totals.retired += len(self.waiting) - len(still_waiting)
        self.waiting = still_waiting

    def fail(self, seqs: Iterable[Sequence], error: Exception) -> None:
        for seq in seqs:
            self.events.fail(seq.group, error)
        self.sweep()

    def reset_cache(self) -> None:
        """All that was computed is out of date: running sequences will be prefilled again."""
        while self.running:
            self._preempt_youngest()
        self.cache.reset_prefix_cache()

    @contextmanager
    def borrow(self, positions: int) -> Iterator[Allocation]:
        """Room in the cache for work that is no request."""
        while (allocation := self.cache.admit(positions, [])) is None:
            self._preempt_youngest()
        try:
            while self.cache.reserve([allocation], positions) < positions:
                self._preempt_youngest()
            yield allocation
        finally:
            self.cache.free(allocation)

    def _in_prefill(self) -> Sequence | None:
        return self.running[-1] if len(self.running) > len(self._decoding) else None

    def _prefill_some(self) -> None:
        """Chunked prefill. A prompt is admitted once those before it are done, so it finds them cached."""
        budget, ready = self._budget, 0
        work = allowance = float(budget.while_decoding if self._decoding else budget.while_idle)
        while seq := self._in_prefill() or self._admit():
            if work < allowance and seq.prefill_left > budget.tokens(work, seq.computed):
                return  # a scrap of a turn is not worth a pass over the weights
            if seq.prefill_left and seq.active:
                count = min(seq.prefill_left, budget.chunk(work, seq.computed))
                if count := self.cache.reserve([seq.allocation], count):
                    work -= budget.work(count, seq.computed)
                    self._prefill(seq, count)
            if seq.active and not seq.prefill_left:
                seq.end_prefill()
            if not seq.active:
                self.sweep()
            elif seq.prefill_left:
                if self.backend.device.type == "cuda":  # or chunks would queue up there, ahead of any cancel
                    torch.cuda.current_stream(self.backend.device).synchronize()
                return
            else:
                self._decoding.insert(ready, seq)  # a first token goes ahead of the rotation
                ready += 1

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self.config.max_num_seqs:
            return None
        seq = self.waiting[0]
        reusable, salt = [] if seq.scoring else seq.token_ids[:-1], seq.request.cache_salt
        if (allocation := self.cache.admit(len(seq.token_ids), reusable, salt, len(self.running))) is None:
            return None
        self.running.append(self.waiting.popleft())
        seq.allocation, seq.computed = allocation, allocation.cached_tokens
        if seq.group.cached_tokens is None:
            seq.group.cached_tokens = seq.computed
            self.totals.cached_tokens += seq.computed
            self.totals.prompt_tokens += len(seq.token_ids)
        return seq

    def _prefill(self, seq: Sequence, count: int) -> None:
        start, request = seq.computed, seq.request
        row, token_ids = seq.allocation.row(start), seq.token_ids[start : start + count]
        try:
            with explain_out_of_memory("running the model"):
                if seq.scoring:
                    following = seq.token_ids[start + 1 : start + count + 1]
                    num_top, limit = request.params.prompt_logprobs or 0, request.sampling.vocab_limit
                    seq.add_scores(self.backend.prefill_scored(row, token_ids, following, num_top, limit))
                else:
                    self.backend.prefill(row, token_ids)
        except DeviceError as error:  # a prompt too large for the memory that is left harms nobody else
            self.events.fail(seq.group, error)
            return
        seq.computed += count
        self.cache.commit(seq.allocation, seq.token_ids, seq.computed)

    def _decode_next_batch(self, steps: int, seconds: float | None, interrupted: Callable[[], bool]) -> None:
        """Launch those whose turn it is, for as many of `steps` as they need and the cache has room for."""
        while batch := list(islice(self._decoding, self.backend.max_rows)):
            wanted = min(steps, *(seq.tokens_left for seq in batch))
            if reserved := self.cache.reserve([seq.allocation for seq in batch], wanted):
                self._decoding.rotate(-len(batch))
                self._decode(batch, reserved, seconds, interrupted)
                return
            self._preempt_youngest()

    def _decode(
        self, batch: list[Sequence], steps: int, seconds: float | None, interrupted: Callable[[], bool]
    ) -> None:
        accepting = len(batch)

        def should_stop() -> bool:
            return accepting < len(batch) or interrupted()

        with closing(self.decoder.launch(batch, Limits(steps, should_stop, seconds))) as passes:
            for outputs in passes:
                for seq, output in zip(batch, outputs, strict=True):
                    if seq.accepting:
                        self._add_output(seq, output)
                if not (accepting := sum(seq.accepting for seq in batch)):
                    break  # the last events wait below, so whoever reads them finds the backend free
                self.events.flush()
        for seq in batch:
            self.cache.commit(seq.allocation, seq.token_ids, seq.computed)
        if not all(seq.active for seq in batch):
            self.sweep()
        self.events.flush()

    def _add_output(self, seq: Sequence, output: StepOutput) -> None:
        kept = seq.add_output(output)
        self.totals.generated_tokens += kept
        if output.drafted:
            self.totals.drafted_tokens += output.drafted
            self.totals.accepted_tokens += min(kept, len(output.samples) - 1)

    def _preempt_youngest(self) -> None:
        seq = self.running[-1]
        self._remove(seq)
        self.waiting.appendleft(seq)
        self.totals.preemptions += 1

    def _remove(self, seq: Sequence) -> None:
        self.cache.free(seq.allocation)
        self.running.remove(seq)
        if seq in self._decoding:
            self._decoding.remove(seq)
