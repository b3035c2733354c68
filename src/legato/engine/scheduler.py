"""Continuous batching: which sequences are admitted, prefilled, decoded or preempted next."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice

from legato.backends.protocol import Awaited, QueuedPrefill, SampledToken, StepOutput
from legato.config import EngineConfig
from legato.engine.cache.manager import Allocation, CacheManager
from legato.engine.decoder import Decoder, Limits
from legato.engine.memory import explain_out_of_memory
from legato.engine.prefill_budget import PrefillBudget
from legato.engine.prefill_policy import Pass, PrefillPolicy
from legato.engine.priority import by_place, enqueue, to_preempt
from legato.engine.reply_prefill import ReplyPrefill
from legato.engine.sequence import Sequence
from legato.engine.sequence_group import EventBuffer, SequenceGroup
from legato.errors import DeviceError
from legato.plan.abi import PAGE_POSITIONS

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
    rounds: int = 0


class Scheduler:
    """Sequences start in the order of priority.py. When the cache is full, the last is preempted.

    The cache holds a whole context, so the first can always finish. Only one thread may call it.
    """

    def __init__(
        self, decoder: Decoder, cache: CacheManager, budget: PrefillBudget, config: EngineConfig
    ) -> None:
        self.decoder = decoder
        self.backend = decoder.backend
        self.cache = cache
        cache.attach(self.backend)
        self.config = config
        self.events = EventBuffer()
        self.totals = Totals()
        self.waiting: list[Sequence] = []  # both are in order of place
        self.running: list[Sequence] = []
        self.replies = ReplyPrefill(cache, budget)
        self._decoding: deque[Sequence] = deque()  # in the order of their turns
        # Within a step: a prefill that may still be running, and the sequences that await its samples.
        self._queued: tuple[QueuedPrefill, list[Sequence]] | None = None
        self._budget = budget
        self._policy = PrefillPolicy(budget)
        self._arrivals = count()

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, groups: Iterable[SequenceGroup]) -> None:
        self._policy.note_arrival(in_company=self.busy)
        for group in sorted(groups, key=lambda group: group.request.priority):  # so that none trade places
            for index in range(group.request.params.n):
                enqueue(self.waiting, Sequence(group, index, self.events, next(self._arrivals)))

    def step(self, interrupted: Callable[[], bool]) -> None:
        """Some prefill, then at least a token for all who decode. It hurries once `interrupted()`."""
        try:
            self._prefill_some(interrupted)
            self._replay_some()
            self._decode_some(interrupted)
        finally:
            self._finish_prefill()

    def sweep(self) -> None:
        """Drop every sequence that has finished, failed or been cancelled."""
        self._sweep_running()
        still_waiting = [seq for seq in self.waiting if seq.active]
        self.totals.retired += len(self.waiting) - len(still_waiting)
        self.waiting = still_waiting

    def fail(self, seqs: Iterable[Sequence], error: Exception) -> None:
        for seq in seqs:
            self.events.fail(seq.group, error)
        self.sweep()

    def reset_cache(self, new_weights: bool = False) -> None:
        """Forget all that was computed. Running sequences compute it again, with the bits that they had.

        With `new_weights` there are no such bits, so their replies so far are prefilled, which is faster.
        """
        while self.running:
            self._preempt_last()
        self.cache.reset_prefix_cache()
        self.replies.pending.clear()
        for seq in self.waiting if new_weights else ():
            if seq.group.completion_tokens:
                seq.prefill_length = len(seq.token_ids)

    @contextmanager
    def borrow(self, positions: int, at_once: int | None = None) -> Iterator[Allocation]:
        """Room in the cache for work that is no request. With `at_once`, `make_room` must add the rest."""
        while (allocation := self.cache.admit(positions, [])) is None:
            self._preempt_last()
        try:
            self.make_room(allocation, positions if at_once is None else at_once)
            yield allocation
        finally:
            self.cache.free(allocation)

    def make_room(self, borrowed: Allocation, tokens: int) -> None:
        """For so many after those computed."""
        while self.cache.reserve([borrowed], tokens) < tokens:
            if not self.running:
                raise DeviceError(f"the KV cache cannot take {tokens:,} tokens at once: give it more memory")
            self._preempt_last()

    def _prefill_some(self, interrupted: Callable[[], bool]) -> None:
        """Chunked prefill, for a turn's work. Some who wait for one pass can start in the next."""
        work = turn = self._budget.while_decoding if self._decoding else self._budget.while_idle
        while (queue := self._admit()) and (work == turn or (work > 0 and not interrupted())):
            wanted = self._policy.next_pass(queue, work, turn, idle=not self._decoding).items()
            counts = {seq: got for seq, n in wanted if (got := self.cache.reserve([seq.allocation], n))}
            if not counts:
                if wanted and not self._decoding:  # no reply will end and make room
                    self._preempt_last()
                return
            work -= math.ceil(self._policy.work(counts))
            self._prefill(counts)
            if self._launch_can_follow(counts, work):
                return
            self._finish_prefill()

    def _admit(self) -> list[Sequence]:
        """Start all for whom there is room, and return those in prefill."""
        self._sweep_running()
        prefilling, held_back = [seq for seq in self.running if seq.prefill_left], 0
        while held_back < min(len(self.waiting), self.config.max_num_seqs - len(self.running)):
            seq = self.waiting[held_back]
            if not seq.active:
                self.sweep()
                return self._admit()
            if self._must_wait(seq, prefilling):
                held_back += 1  # it keeps its place among the `max_num_seqs`
            elif self._start(seq):
                self.running.append(self.waiting.pop(held_back))
                if seq.prefill_left:
                    enqueue(prefilling, seq)
                self.running.sort(key=by_place)
            else:
                break
        return prefilling

    def _must_wait(self, seq: Sequence, prefilling: list[Sequence]) -> bool:
        """A prefix is computed once, for all who share it. And a prompt's scores precede any reply."""
        if seq.index and any(other.scoring and other.group is seq.group for other in prefilling):
            return True
        if seq.reusable < PAGE_POSITIONS or not self.config.enable_prefix_caching:
            return False
        return self._policy.waits_for_prefix(seq, prefilling)

    def _start(self, seq: Sequence) -> bool:
        prompt, salt = memoryview(seq.request.packed_prompt), seq.request.cache_salt
        reusable = (prompt if seq.reusable <= len(prompt) else seq.token_ids)[: seq.reusable]
        header = seq.request.generation_prompt_start
        allocation = self.cache.admit(len(seq.token_ids), reusable, salt, len(self.running), header)
        if allocation is None:
            return False
        seq.allocation, seq.computed = allocation, allocation.cached_tokens
        if seq.group.cached_tokens is None:
            seq.group.cached_tokens = seq.computed
            self.totals.cached_tokens += seq.computed
            self.totals.prompt_tokens += len(seq.token_ids)
        self._decode_if_ready([seq])
        return True

    def _prefill(self, counts: Pass) -> None:
        """Queue a pass, and while it runs do all that does not depend on its tokens."""
        inputs = [seq.to_prefill(count) for seq, count in counts.items()]
        try:
            with explain_out_of_memory("running the model"):
                queued = self.backend.queue_prefill(inputs)
        except DeviceError as error:  # a prompt too large for the memory that is left harms nobody else
            if len(counts) == 1:
                self.fail(counts, error)
                self.events.flush()
                return
            for seq in counts:
                seq.prefills_alone = True
                self._requeue(seq)
            return
        sampled = [seq for seq, each in zip(counts, inputs, strict=True) if each.sample]
        self._queued = queued, sampled
        for index, seq in enumerate(sampled):
            seq.await_token(Awaited(index, self._deliver_first_tokens))
        for (seq, tokens), scores in zip(counts.items(), queued.scores, strict=True):
            self._add_prefilled(seq, tokens, scores)
        # Only a launch that awaits a token is ordered behind the head, so those who do go first.
        self._decode_if_ready(sorted(counts, key=lambda seq: not seq.awaited))

    def _add_prefilled(self, seq: Sequence, tokens: int, scores: list[SampledToken]) -> None:
        if seq.scoring:
            seq.add_scores(scores)
        seq.computed += tokens
        self.cache.commit(seq.allocation, seq.token_ids, seq.computed)
        if seq.active and not seq.prefill_left:
            seq.end_prefill()

    def _launch_can_follow(self, counts: Pass, work: float) -> bool:
        """Whether decoding comes next in this turn, and can be queued behind the pass that is running."""
        if not (self._queued and self._queued[0].can_be_followed and self.decoder.can_follow_prefill):
            return False
        can_start = self.waiting and len(self.running) < self.config.max_num_seqs
        if work > 0 and (can_start or any(seq.prefill_left for seq in self.running)):
            return False
        if any(seq.replay_left > 0 and not seq.prefill_left for seq in self.running):
            return False
        return all(seq.prefill_left or seq.can_follow_prefill for seq in counts)

    def _finish_prefill(self) -> None:
        """Unless a launch has taken its tokens."""
        if self._queued:
            self._add_first_tokens()
            self._sweep_running()
            self.events.flush()
            time.sleep(0)  # lets readers take their first tokens now, and not once the next launch is made

    def _deliver_first_tokens(self) -> None:
        """From within the launch that follows them, which still uses the pages of any that they end."""
        self._add_first_tokens()
        self.events.flush()

    def _add_first_tokens(self) -> None:
        assert self._queued
        (queued, seqs), self._queued = self._queued, None
        for seq in seqs:
            seq.stop_awaiting()
        for seq, sampled in zip(seqs, queued.samples(), strict=True):
            self._add_output(seq, StepOutput([sampled], 0))

    def _replay_some(self) -> None:
        """A paused reply goes through the decode path again, since prefill would give it other bits."""
        left = self._budget.replayed
        for seq in [seq for seq in self.running if seq.replay_left > 0 and not seq.prefill_left]:
            if not left:
                return
            if not (tokens := self.cache.reserve([seq.allocation], min(left, seq.replay_left))):
                self._preempt_last()
                return
            start, stop = seq.computed, seq.computed + tokens
            self.backend.replay(seq.allocation.row(start), seq.token_ids[start:stop], seq.token_ids[stop])
            seq.computed, left = stop, left - tokens
            self.cache.advance(seq.allocation, seq.computed)
            self._decode_if_ready([seq])

    def _decode_if_ready(self, seqs: Iterable[Sequence]) -> None:
        """Newcomers go ahead of the rotation."""
        self._decoding.extendleft(
            reversed([seq for seq in seqs if not (seq.prefill_left or seq.replay_left)])
        )

    def _decode_some(self, interrupted: Callable[[], bool]) -> None:
        batches = -(-len(self._decoding) // self.backend.max_rows)
        steps, seconds = _LAUNCH_STEPS, self.config.max_launch_seconds or self.backend.max_launch_seconds
        if batches > 1:
            steps, seconds = _ROTATION_STEPS, min(seconds or _ROTATION_SECONDS, _ROTATION_SECONDS)
        if len(self.running) > len(self._decoding):
            steps = _STEPS_BETWEEN_CHUNKS
        self.events.flush()
        for _ in range(batches):
            self._decode_next_batch(steps, seconds, interrupted)

    def _decode_next_batch(self, steps: int, seconds: float | None, interrupted: Callable[[], bool]) -> None:
        """Launch those whose turn it is, for as many of `steps` as they need and the cache has room for."""
        while batch := list(islice(self._decoding, self.backend.max_rows)):
            wanted = min(steps, *(seq.tokens_left for seq in batch))
            if reserved := self.cache.reserve([seq.allocation for seq in batch], wanted):
                self._decoding.rotate(-len(batch))
                self._decode(batch, reserved, seconds, interrupted)
                return
            if self._queued:  # its tokens may end some, and none can be paused while it awaits one
                self._finish_prefill()
            else:
                self._preempt_last()

    def _decode(
        self, batch: list[Sequence], steps: int, seconds: float | None, interrupted: Callable[[], bool]
    ) -> None:
        accepting, newcomers = len(batch), [seq for seq in batch if seq.awaited]

        def should_stop() -> bool:
            return accepting < len(batch) or not all(seq.accepting for seq in newcomers) or interrupted()

        with closing(self.decoder.launch(batch, Limits(steps, should_stop, seconds))) as passes:
            for outputs in passes:
                for seq, output in zip(batch, outputs, strict=True):
                    if seq.accepting:
                        self._add_output(seq, output)
                newcomers.clear()
                if not (accepting := sum(seq.accepting for seq in batch)):
                    break  # the last events wait below, so whoever reads them finds the backend free
                self.events.flush()
        for seq in batch:
            self.cache.advance(seq.allocation, seq.computed)
        self._sweep_running()
        self.events.flush()

    def _add_output(self, seq: Sequence, output: StepOutput) -> None:
        kept = seq.add_output(output)
        self.totals.generated_tokens += kept
        if output.drafted:
            self.totals.rounds += 1
            self.totals.drafted_tokens += output.drafted
            self.totals.accepted_tokens += min(kept, len(output.samples) - 1)

    def _sweep_running(self) -> None:
        """The queue may be very long, so it is searched only if a request has ended with choices left."""
        # A constraint has refused their first token. Decoding it again would overwrite what prefill wrote.
        for seq in [seq for seq in self.running if seq.computed == len(seq.token_ids) and seq.active]:
            self._requeue(seq)
        ended = [seq for seq in self.running if not seq.active]
        for seq in ended:
            self._remove(seq)
            self.totals.retired += 1
            if self.config.enable_prefix_caching:
                self.replies.add(seq.token_ids, seq.prefill_length, seq.request.cache_salt)
        if any(not seq.finished and seq.request.params.n > 1 for seq in ended):
            self.sweep()

    def _preempt_last(self) -> None:
        self._requeue(to_preempt(self.running))
        self.totals.preemptions += 1

    def _requeue(self, seq: Sequence) -> None:
        self._remove(seq)
        enqueue(self.waiting, seq)

    def _remove(self, seq: Sequence) -> None:
        self.cache.free(seq.allocation)
        self.running.remove(seq)
        if seq in self._decoding:
            self._decoding.remove(seq)
