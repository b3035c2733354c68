"""A submitted request, and the sequences that its choices become."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any
from weakref import WeakSet

from legato.backends.protocol import Row, SampledToken, SequenceInput, StepOutput
from legato.engine.cache.pages import PageTable
from legato.engine.constraint import Constraint
from legato.engine.events import ErrorEvent, Event, FinishEvent, PromptEvent, TokenEvent, Usage
from legato.engine.outputs import Acceptance, PackedLogprobs
from legato.engine.reply import Reply, pack_logprobs
from legato.engine.request import Request
from legato.errors import KernelError

KeyedEvent = tuple[Any, Event]  # a job's address, and one of its events
Callback = Callable[[list[KeyedEvent]], None]  # on the engine's threads: it must neither block nor raise


class SequenceGroup:
    """Any thread may set `over`, to cancel. The other fields are the engine thread's, or its checker's."""

    def __init__(self, request: Request, callback: Callback, address: object = None) -> None:
        self.request = request
        self.callback = callback
        self.address = address
        self.over = False
        self.cached_tokens: int | None = None  # None until its first choice has started
        self.completion_tokens = 0
        self.choices_left = request.params.n

    @property
    def usage(self) -> Usage:
        return Usage(len(self.request.prompt_token_ids), self.cached_tokens or 0, self.completion_tokens)

    @cached_property
    def checker(self) -> ThreadPoolExecutor:
        """With a grammar, a thread of the job's own ends its choices in order, so no other job waits."""
        return ThreadPoolExecutor(1, "legato-check")

    def count_finish(self) -> None:
        self.choices_left -= 1
        if not self.choices_left:
            self.over = True

    def finish_checked(self, events: list[Event], answer: str | None) -> None:
        """On the checker's thread."""
        if not self.over:
            try:
                if self.request.grammar and answer is not None:
                    self.request.grammar.check(answer)
                self.count_finish()
            except Exception as error:
                self.over, events = True, [ErrorEvent(error)]
            self.callback([(self.address, event) for event in events])
        if self.over:  # the thread ends with its executor, though the caller may keep thousands of jobs
            vars(self).pop("checker", None)


class EventBuffer:
    """Gathers a step's events, so that a reader of many jobs is woken once for them all."""

    def __init__(self) -> None:
        self._letters: defaultdict[Callback, list[KeyedEvent]] = defaultdict(list)
        self._unchecked: list[tuple[SequenceGroup, list[Event], str | None]] = []
        self.checks: WeakSet[Future[None]] = WeakSet()  # that may still be running

    def post(self, job: SequenceGroup, event: Event) -> None:
        self._letters[job.callback].append((job.address, event))

    def finish(self, job: SequenceGroup, events: list[Event], answer: str | None) -> None:
        """A choice's last events. If the model itself ended it, `answer` must pass the grammar's check."""
        if job.request.grammar:
            self._unchecked.append((job, events, answer))
        else:
            self._letters[job.callback] += ((job.address, event) for event in events)
            job.count_finish()

    def fail(self, job: SequenceGroup, error: Exception) -> None:
        if not job.over:
            job.over = True
            self.post(job, ErrorEvent(error))

    def send(self) -> None:
        while self._letters:
            callback, letters = self._letters.popitem()
            callback(letters)
        while self._unchecked:  # only now, or they could overtake their choices' earlier events
            job, events, answer = self._unchecked.pop(0)
            self.checks.add(job.checker.submit(job.finish_checked, events, answer))


class Choice:
    """One sequence. What takes memory is made on first use, so that a long queue is cheap."""

    def __init__(self, job: SequenceGroup, index: int, events: EventBuffer) -> None:
        self.job = job
        self.index = index
        self.table = PageTable()
        self.written = 0  # the tokens whose KV is in the table
        self.finished = False
        self.scoring = index == 0 and job.request.params.prompt_logprobs is not None
        self._request = job.request
        self._events = events
        self._awaits_mask = False
        self._drafted = self._accepted = 0
        self._prompt_logprobs: list[PackedLogprobs] = []

    @cached_property
    def token_ids(self) -> list[int]:
        """The prompt and the reply so far. The last is the next input of decode."""
        return list(self._request.prompt_token_ids)

    @property
    def active(self) -> bool:
        return not (self.finished or self.job.over)

    @property
    def masked(self) -> bool:
        return self._constraint is not None and self._constraint.masked

    @property
    def taking(self) -> bool:
        """Whether the running launch's next pick is of use. One that lacked its mask is dropped."""
        return not (self.finished or self.job.over or self._awaits_mask)

    @property
    def unwritten(self) -> int:
        """The tokens that prefill still owes."""
        return len(self.token_ids) - 1 - self.written

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self._request.prompt_token_ids)

    @property
    def tokens_left(self) -> int:
        return self._request.max_tokens - self.generated

    def to_input(self, whole_text: bool = False) -> SequenceInput:
        """For the next launch."""
        row, sampling = Row(self.written, self.table.pages), self._request.sampling_for(self.index)
        prompt_length = len(self._request.prompt_token_ids)
        mask = self._constraint.mask if self._constraint and self._constraint.masked else None
        self._awaits_mask = False
        if whole_text or sampling.penalized:
            return SequenceInput(row, self.token_ids[:], sampling, prompt_length, mask)
        return SequenceInput(row, self.token_ids[-1:], sampling, mask=mask)

    def take(self, run: StepOutput) -> int:
        """Report what a pass picked, up to the end of the reply, and count the tokens."""
        self._drafted += run.drafted
        for index, sampled in enumerate(run.samples):
            if not (self.taking and self._admissible(sampled)):
                return index
            self._accepted += index + 1 < len(run.samples)
            self._take(sampled)
        return len(run.samples)

    def take_scores(self, start: int, samples: list[SampledToken]) -> None:
        """Keep the logprobs of the prompt tokens that follow position `start`."""
        if fault := next((sampled.fault for sampled in samples if sampled.fault), None):
            self._events.fail(self.job, KernelError(fault))
            return
        tokenizer = self._request.tokenizer
        self._prompt_logprobs[start:] = [pack_logprobs(sampled, tokenizer) for sampled in samples]

    def end_prefill(self) -> None:
        """Report the prompt's scores. If no reply is wanted, that finishes all choices of the job."""
        job = self.job
        if self.scoring:
            self._events.post(job, PromptEvent(self._prompt_logprobs))
            self.scoring = False
        if not self._request.max_tokens:
            for index in range(self._request.params.n):
                self._events.post(job, FinishEvent(index, "length", None, job.usage))
            job.over = True

    def _admissible(self, sampled: SampledToken) -> bool:
        """False if the pick is a failure, which ends the whole job, or must be made again."""
        constraint = self._constraint
        if constraint and constraint.error:
            self._events.fail(self.job, constraint.error)
        elif sampled.fault:
            self._events.fail(self.job, KernelError(sampled.fault))
        elif constraint and constraint.refuses(sampled.token):
            self._awaits_mask = True
        else:
            return True
        return False

    def _take(self, sampled: SampledToken) -> None:
        job, request, reply = self.job, self._request, self._reply
        self.token_ids.append(sampled.token)
        self.written += 1
        job.completion_tokens += 1
        text = reply.add(sampled.token)
        logprobs = None if sampled.logprob is None else pack_logprobs(sampled, request.tokenizer)
        event = TokenEvent(
            self.index, sampled.token, text, logprobs, bool(reply.finish_reason), reply.thinking
        )
        if reply.finish_reason:
            self.finished = True
            acceptance = Acceptance(self._drafted, self._accepted)
            finish = FinishEvent(self.index, reply.finish_reason, reply.stop_reason, job.usage, acceptance)
            answer = "".join(reply.answer) if sampled.token in request.end_tokens else None
            self._events.finish(job, [event, finish], answer)
            return
        self._events.post(job, event)
        if self._constraint:
            self._constraint.advance(sampled.token)
            self._awaits_mask = self._constraint.masked

    @cached_property
    def _reply(self) -> Reply:
        return Reply(self._request)

    @cached_property
    def _constraint(self) -> Constraint | None:
        request = self._request
        budgeted = request.thinking and request.thinking.budget is not None
        needed = request.grammar or budgeted or request.suppressed_first
        return Constraint(request, self._reply.block) if needed else None
