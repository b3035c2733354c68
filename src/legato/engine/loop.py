"""The engine loop: the thread that owns the backend, and the ways in which other threads reach it."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

import torch

from legato.backends.updates import update_every_rank
from legato.checkpoint.values import some
from legato.engine.decoder import TRIAL_POSITIONS, trial_follow, trial_run, trial_start
from legato.engine.events import Stats
from legato.engine.memory import explain_out_of_memory
from legato.engine.scheduler import Scheduler
from legato.engine.sequence_group import SequenceGroup
from legato.engine.sleep import MODES, KeysOf, Sleeper, read_tags
from legato.errors import (
    DeviceError,
    EngineClosedError,
    EngineSleepingError,
    InputError,
    LegatoError,
    QueueFullError,
    checks,
)

_log = logging.getLogger("legato")

_CLOSING_SECONDS = 5  # after which a rank that has stopped or hung no longer holds up the end
IDLE_SECONDS = 0.02  # after which replies are prefilled; a caller that loops is back before then

_Result = TypeVar("_Result")


class EngineLoop:
    """Anything in the inbox ends the running launch. With no work, the thread sleeps on the inbox.

    Nothing here refers to the LLM, so a dropped LLM is collected, and its finalizer closes the loop.
    """

    def __init__(self, scheduler: Scheduler, keys_of: KeysOf = sorted) -> None:
        self._keys_of = keys_of
        self.scheduler = scheduler  # for this thread alone: reach it through `call`
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # `put` is safe even in a finalizer
        self._lock = threading.RLock()  # no work enters the inbox once there is a refusal
        self._refusal: str | None = None
        self._closed = False
        self._pid = os.getpid()
        self._spoiled: frozenset[str] = frozenset()  # weights that a failed update left old, new or torn
        self._sleeper = Sleeper(scheduler, keys_of)
        self._submitted = 0
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._process_group = scheduler.backend.group
        self._process_group.watch(partial(_wake, self._inbox))
        # A daemon, since Python waits for other threads before it runs the finalizer that would end this one.
        self._thread = threading.Thread(target=self._run, name="legato-engine", daemon=True)
        self._thread.start()

    def submit(self, groups: Sequence[SequenceGroup]) -> None:
        count = sum(group.request.params.n for group in groups)
        with self._entering():
            self.check_health()
            self._sleeper.check()
            self._check_queue(count)
            self._submitted += count
            self._inbox.put(partial(self._add, groups))

    def cancel(self, groups: Sequence[SequenceGroup]) -> None:
        """It never blocks, so the garbage collector may call it on any thread."""
        if unfinished := [group for group in groups if not group.done]:
            for group in unfinished:
                group.done = True
            self._inbox.put(self.scheduler.sweep)

    def call(self, work: Callable[[], _Result]) -> "Future[_Result]":
        """Run `work` on the engine's thread, between launches."""

        def on_whole_model() -> _Result:
            self._check_weights()
            self._sleeper.check()
            return work()

        return self._post(on_whole_model)

    def update_weights(
        self, update: Mapping[str, torch.Tensor], abandoned: threading.Event
    ) -> "Future[None]":
        """Write a `checked_update`. Its tensors are not to be trusted once their owner has `abandoned` it."""
        return self._post(partial(self._update_weights, update, abandoned))

    def sleep(self, level: int, mode: str) -> "Future[None]":
        level, mode = checks.integer("level", level, 0, 2), checks.one_of("mode", mode, MODES)
        return self._post(partial(self._sleep, level, mode))

    def wake_up(self, tags: object) -> "Future[bool]":
        return self._post(partial(self._wake_up, read_tags(tags)))

    def reset_prefix_cache(self) -> "Future[None]":
        return self._post(self.scheduler.reset_cache)

    def stats(self) -> Stats:
        self.check_process()
        scheduler, totals = self.scheduler, self.scheduler.totals
        running, pages = len(scheduler.running), scheduler.cache.kv.pages
        window_pages = scheduler.cache.window_pages
        slots = scheduler.cache.recurrent.slots if scheduler.cache.recurrent else None
        return Stats(
            waiting=max(0, self._submitted - totals.retired - running),  # the counts may be a moment apart
            running=running,
            kv_pages=pages.size,
            kv_pages_used=pages.size - pages.available,
            window_pages=window_pages.size,
            window_pages_used=window_pages.size - window_pages.available,
            recurrent_slots=slots.size if slots else 0,
            recurrent_slots_used=slots.size - slots.available if slots else 0,
            prompt_tokens_total=totals.prompt_tokens,
            cached_tokens_total=totals.cached_tokens,
            generated_tokens_total=totals.generated_tokens,
            preemptions_total=totals.preemptions,
            drafted_tokens_total=totals.drafted_tokens,
            accepted_tokens_total=totals.accepted_tokens,
            rounds_total=totals.rounds,
            sleeping=bool(self._sleeper.asleep),
        )

    def check_health(self) -> None:
        self._check_open()
        self._check_weights()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineClosedError(
                f"this LLM was made in process {self._pid} and inherited through fork, which does not copy "
                "its engine; make the LLM in the process that uses it, and start that with the spawn method"
            )

    def drain(self) -> "Future[None]":
        """Refuse new work. The thread ends when the rest is done."""
        self._refuse("the engine is shutting down")
        return self._ended

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child runs the finalizer too
            return
        self._refuse("the engine is closed", at_once=True)
        if threading.current_thread() is self._thread:
            return
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive() and self._process_group.size > 1:
            self._process_group.fail(
                f"the ranks did not finish their work within {_CLOSING_SECONDS} s of closing"
            )
        self._thread.join()

    def warm_up(self) -> None:
        """On the engine's thread."""
        scheduler = self.scheduler
        with scheduler.borrow(TRIAL_POSITIONS) as scratch:
            scheduler.decoder.prepare(scheduler.config.max_num_seqs, scratch)
            trial_run(scheduler.backend, scratch)
        with scheduler.borrow(TRIAL_POSITIONS) as scratch:
            trial_start(scheduler.backend, scratch, may_pause=scheduler.config.max_num_seqs > 1)
        with scheduler.borrow(TRIAL_POSITIONS) as scratch:
            trial_follow(scheduler.backend, scratch)

    def prefill_replies(self) -> None:
        """On the engine's thread, with no request unfinished. It yields to anything in the inbox."""
        self.scheduler.replies.run(self.scheduler.decoder, self._has_work)

    def _entering(self) -> "threading.RLock":
        self.check_process()  # first: in a forked child, the lock may be held for ever
        return self._lock

    def _post(self, work: Callable[[], _Result]) -> "Future[_Result]":
        future: Future[_Result] = Future()
        future.set_running_or_notify_cancel()  # the work is done even if its waiter leaves
        with self._entering():
            self._check_open()
            self._inbox.put(partial(self._answer, work, future))
        return future

    def _add(self, groups: Sequence[SequenceGroup]) -> None:
        self.scheduler.add(groups)
        if not self._sleeper.ready:  # they were submitted while it fell asleep
            for group in groups:
                self.scheduler.events.fail(group, self._sleeper.refusal())
            self.scheduler.sweep()
            self.scheduler.events.flush()

    def _sleep(self, level: int, mode: str) -> None:
        scheduler, may_run = self.scheduler, self._sleeper.ready and not self._spoiled
        self._sleeper.pause(level)
        while mode == "wait" and may_run and scheduler.busy:
            if self._closed:
                raise EngineClosedError(self._refusal)
            scheduler.sweep()  # a cancel cannot get through the inbox meanwhile
            self._guarded(partial(scheduler.step, lambda: self._closed))
        if mode == "abort":
            self._fail_all(EngineSleepingError("the engine went to sleep before this request was finished"))
        self._sleeper.release(level)

    def _update_weights(self, update: Mapping[str, torch.Tensor], abandoned: threading.Event) -> None:
        if abandoned.is_set():
            return
        self._sleeper.before_update(update)
        self.scheduler.reset_cache(new_weights=True)
        try:
            with explain_out_of_memory("updating the weights"):
                update_every_rank(self.scheduler.backend, update)
            if abandoned.is_set():
                raise InputError("its caller was interrupted")
        except BaseException as error:
            self._spoiled = self._spoiled.union(update)
            raise DeviceError(f"{str(error) or repr(error)}; {self._describe_spoiled()}") from error
        self._spoiled = self._spoiled.difference(update)
        self._sleeper.after_update(update)
        self._renew_graphs()

    def _wake_up(self, tags: frozenset[str]) -> bool:
        is_awake = self._sleeper.wake_up(tags)
        self._renew_graphs()
        return is_awake

    def _renew_graphs(self) -> None:
        """They are dropped when tensors move. Without them, prefill gives the same bits."""
        if self._sleeper.ready and not self._spoiled:
            try:
                with explain_out_of_memory("capturing CUDA graphs"):
                    self.scheduler.decoder.capture_graphs()
            except DeviceError as error:
                _log.warning(f"first tokens will be slower until the next wake_up or update_weights: {error}")

    def _describe_spoiled(self) -> str:
        return (
            "a weight update failed half way, so nothing is served until update_weights has rewritten "
            f"all that it was given; still to come: {some(self._keys_of(self._spoiled))}"
        )

    def _check_weights(self) -> None:
        if self._spoiled:
            raise EngineClosedError(self._describe_spoiled())

    def _check_open(self) -> None:
        self.check_process()
        if self._refusal:
            raise EngineClosedError(self._refusal)

    def _check_queue(self, count: int) -> None:
        config = self.scheduler.config
        if config.max_waiting_seqs is None:
            return
        capacity = config.max_num_seqs + config.max_waiting_seqs
        if count > capacity:
            raise InputError(f"n is {count} in all, and the engine holds at most {capacity} sequences")
        if (held := self._submitted - self.scheduler.totals.retired) + count > capacity:
            raise QueueFullError(f"the queue is full: {held} sequences are running or waiting, of {capacity}")

    def _refuse(self, reason: str, at_once: bool = False) -> None:
        with self._entering():
            if not self._closed:
                self._refusal, self._closed = reason, at_once
            _wake(self._inbox)

    def _run(self) -> None:
        device = self.scheduler.backend.device
        try:
            with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self._serve()
        except BaseException as error:
            _log.error(f"the engine has failed: {error}", exc_info=not isinstance(error, LegatoError))
            self._refuse(f"the engine has failed: {error}", at_once=True)
        finally:
            while not self._inbox.empty():
                self._inbox.get()()
            self._fail_all(EngineClosedError(self._refusal))
            try:
                self._process_group.close()
            finally:
                self._ended.set_result(None)

    def _serve(self) -> None:
        while not self._closed:
            self._process_group.check()
            draining = self._refusal is not None  # read first: by then, all accepted work is in the inbox
            if self._has_work():
                self._inbox.get()()
            elif self.scheduler.busy and self._spoiled:
                self._fail_all(EngineClosedError(self._describe_spoiled()))
            elif self.scheduler.busy and self._sleeper.ready:
                self._guarded(partial(self.scheduler.step, self._has_work))
            elif draining:
                return
            else:
                self._idle()

    def _idle(self) -> None:
        has_replies = self.scheduler.replies.pending and self._sleeper.ready
        try:
            work = self._inbox.get(timeout=IDLE_SECONDS if has_replies else None)
        except Empty:
            work = partial(self._guarded, self.prefill_replies)
        work()

    def _fail_all(self, error: EngineClosedError) -> None:
        scheduler = self.scheduler
        scheduler.fail([*scheduler.running, *scheduler.waiting], error)
        scheduler.events.flush()

    def _has_work(self) -> bool:
        return not self._inbox.empty()

    def _guarded(self, work: Callable[[], None]) -> None:
        scheduler = self.scheduler
        try:
            with explain_out_of_memory("running the model"):
                work()
        except Exception as error:
            if not scheduler.running:
                _log.warning(f"emptying the prefix cache after a failure that ended no request: {error}")
            # The failed call may have left anything in the cache.
            scheduler.fail(scheduler.running, error)
            scheduler.reset_cache()
            with scheduler.borrow(TRIAL_POSITIONS) as scratch:
                trial_run(scheduler.backend, scratch)
            scheduler.events.flush()

    def _answer(self, work: Callable[[], _Result], future: "Future[_Result]") -> None:
        try:
            if self._closed:
                self._check_open()
            with explain_out_of_memory("running the model"):
                future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def _wake(inbox: SimpleQueue[Callable[[], None]], *_: object) -> None:
    inbox.put(lambda: None)
