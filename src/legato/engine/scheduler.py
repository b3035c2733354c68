"""Decides what the backend does next: who is admitted, prefilled, decoded or paused."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch

from legato.backends.protocol import Row, StepOutput
from legato.engine.cache.pages import PagePool, pages_for
from legato.engine.decoder import Decoder, Limits
from legato.engine.memory import explain_out_of_memory
from legato.engine.pacing import Pacing
from legato.engine.sequence_group import Choice, EventBuffer, SequenceGroup
from legato.errors import DeviceError
from legato.plan.abi import PAGE_POSITIONS

MAX_NUM_SEQS = 64

_LAUNCH_STEPS = 256  # a relaunch is then negligible; pages taken further ahead would evict cached ones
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
    """Sequences start in order of arrival, and when pages run out the youngest goes back to the queue.

    The pool holds a whole context, so the oldest can always finish. Only one thread may call it.
    """

    def __init__(
        self, decoder: Decoder, pool: PagePool, pacing: Pacing, max_num_seqs: int, seconds: float | None
    ) -> None:
        self.decoder = decoder
        self.backend = decoder.backend
        self.pool = pool
        self.max_num_seqs = max_num_seqs
        self.events = EventBuffer()
        self.totals = Totals()
        self.waiting: deque[Choice] = deque()
        self.running: list[Choice] = []  # oldest first; only the last may be in prefill
        self._decoding: deque[Choice] = deque()  # in the order of their turns
        self._pacing = pacing
        self._seconds = seconds

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, jobs: Iterable[SequenceGroup]) -> None:
        for job in jobs:
            self.waiting += (Choice(job, index, self.events) for index in range(job.request.params.n))

    def step(self, interrupted: Callable[[], bool]) -> None:
        """Some prefill, then at least a token for all who decode. It hurries once `interrupted()`."""
        self._prefill_some()
        passes = -(-len(self._decoding) // self.backend.max_rows)
        steps, seconds = _LAUNCH_STEPS, self._seconds
        if passes > 1:
            steps, seconds = _ROTATION_STEPS, min(seconds or _ROTATION_SECONDS, _ROTATION_SECONDS)
        if self._in_prefill():
            steps = _STEPS_BETWEEN_CHUNKS
        self.events.send()
        for _ in range(passes):
            if batch := self._next_batch():
                self._decode(batch, self._reserve(batch, steps), seconds, interrupted)

    def sweep(self) -> None:
        """Drop every sequence that has finished, failed or been cancelled."""
        for choice in [choice for choice in self.running if not choice.active]:
            self._remove(choice)
            self.totals.retired += 1
        still_waiting = deque(choice for choice in self.waiting if choice.active)
        self.totals.retired += len(self.waiting) - len(still_waiting)
        self.waiting = still_waiting

    def fail(self, choices: Iterable[Choice], error: Exception) -> None:
        for choice in choices:
            self.events.fail(choice.job, error)
        self.sweep()

    def forget_kv(self) -> None:
        """All KV is out of date: running sequences will be prefilled again."""
        while self.running:
            self._preempt_youngest()
        self.pool.clear_cache()

    @contextmanager
    def borrow(self, positions: int) -> Iterator[list[int]]:
        """Pages for work that is no request."""
        while (table := self.pool.open(positions)) is None:
            self._preempt_youngest()
        try:
            yield table.pages
        finally:
            self.pool.resize(table, 0)

    def _in_prefill(self) -> Choice | None:
        return self.running[-1] if len(self.running) > len(self._decoding) else None

    def _prefill_some(self) -> None:
        """A prompt is admitted only when those before it are written, so it finds their pages cached."""
        pacing, ready = self._pacing, 0
        work = allowance = float(pacing.among_streams if self._decoding else pacing.alone)
        while choice := self._in_prefill() or self._admit():
            count = min(choice.unwritten, max(pacing.tokens(work, choice.written), 0))
            if work == allowance:
                count = min(choice.unwritten, max(count, PAGE_POSITIONS))
            elif count < choice.unwritten:
                return  # a scrap of a turn is not worth a pass over the weights
            if count and choice.active:
                work -= pacing.work(count, choice.written)
                self._prefill(choice, count)
            if choice.active and not choice.unwritten:
                choice.end_prefill()
            if not choice.active:
                self.sweep()
            elif choice.unwritten:
                if self.backend.device.type == "cuda":  # or chunks would queue up there, ahead of any cancel
                    torch.cuda.current_stream(self.backend.device).synchronize()
                return
            else:
                self._decoding.insert(ready, choice)  # a first token goes ahead of the rotation
                ready += 1

    def _admit(self) -> Choice | None:
        if not self.waiting or len(self.running) == self.max_num_seqs:
            return None
        choice = self.waiting[0]
        reusable = () if choice.scoring else choice.token_ids[:-1]
        # A spare page for each running sequence, or the newcomer would be preempted within a few tokens.
        table = self.pool.open(
            len(choice.token_ids), reusable, len(self.running), choice.job.request.cache_salt
        )
        if table is None:
            return None
        self.running.append(self.waiting.popleft())
        choice.table, choice.written = table, table.sealed * PAGE_POSITIONS
        if choice.job.cached_tokens is None:
            choice.job.cached_tokens = choice.written
            self.totals.cached_tokens += choice.written
            self.totals.prompt_tokens += len(choice.token_ids)
        return choice

    def _prefill(self, choice: Choice, count: int) -> None:
        start, request = choice.written, choice.job.request
        row, token_ids = Row(start, choice.table.pages), choice.token_ids[start : start + count]
        try:
            with explain_out_of_memory("running the model"):
                if choice.scoring:
                    following = choice.token_ids[start + 1 : start + count + 1]
                    ranks, limit = request.params.prompt_logprobs or 0, request.sampling.vocab_limit
                    choice.take_scores(
                        start, self.backend.prefill_scored(row, token_ids, following, ranks, limit)
                    )
                else:
                    self.backend.prefill(row, token_ids)
        except DeviceError as error:  # a prompt too large for the memory that is left harms nobody else
            self.events.fail(choice.job, error)
            return
        choice.written += count
        self.pool.seal(choice.table, choice.token_ids, choice.written)

    def _next_batch(self) -> list[Choice]:
        """Those whose turn it is, with room for a step."""
        while True:
            batch = list(islice(self._decoding, self.backend.max_rows))
            if self._fits(batch, 1):
                self._decoding.rotate(-len(batch))
                return batch
            self._preempt_youngest()

    def _fits(self, batch: list[Choice], steps: int) -> bool:
        missing = sum(pages_for(choice.written + steps) - len(choice.table.pages) for choice in batch)
        return missing <= self.pool.available

    def _reserve(self, batch: list[Choice], steps: int) -> int:
        """Take pages for as many of `steps` as the pool and every member allow."""
        steps = min(steps, *(choice.tokens_left for choice in batch))
        if not self._fits(batch, steps):
            steps = min(steps, *(PAGE_POSITIONS - choice.written % PAGE_POSITIONS for choice in batch))
        for choice in batch:
            self.pool.resize(choice.table, choice.written + steps)
        return steps

    def _decode(
        self, batch: list[Choice], steps: int, seconds: float | None, interrupted: Callable[[], bool]
    ) -> None:
        taking = len(batch)

        def should_stop() -> bool:
            return taking < len(batch) or interrupted()

        with closing(self.decoder.launch(batch, Limits(steps, should_stop, seconds))) as passes:
            for runs in passes:
                for choice, run in zip(batch, runs, strict=True):
                    if choice.taking:
                        self._take(choice, run)
                if not (taking := sum(choice.taking for choice in batch)):
                    break  # the last events wait below, so whoever reads them finds the backend free
                self.events.send()
        for choice in batch:
            self.pool.seal(choice.table, choice.token_ids, choice.written)
            self.pool.resize(choice.table, choice.written)
        if not all(choice.active for choice in batch):
            self.sweep()
        self.events.send()

    def _take(self, choice: Choice, run: StepOutput) -> None:
        taken = choice.take(run)
        self.totals.generated_tokens += taken
        self.totals.drafted_tokens += run.drafted
        self.totals.accepted_tokens += min(taken, len(run.samples) - 1)

    def _preempt_youngest(self) -> None:
        choice = self.running[-1]
        self._remove(choice)
        self.waiting.appendleft(choice)
        self.totals.preemptions += 1

    def _remove(self, choice: Choice) -> None:
        self.pool.resize(choice.table, 0)
        self.running.remove(choice)
        if choice in self._decoding:
            self._decoding.remove(choice)
