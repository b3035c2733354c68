"""A submitted request, and the sequences that its choices become."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from legato.backends.protocol import Member, Pick, Row, Run
from legato.engine.events import ErrorEvent, Event, FinishEvent, PromptEvent, TokenEvent, Usage
from legato.engine.grammar import Grammar
from legato.engine.outputs import Acceptance, PackedLogprobs
from legato.engine.pages import PageTable
from legato.engine.reply import Reply, pack_logprobs
from legato.engine.request import Request
from legato.errors import KernelError

Letter = tuple[Any, Event]  # a job's address, and one of its events
Courier = Callable[[list[Letter]], None]  # runs on the engine's thread, so it must neither block nor raise


class Job:
    """Any thread may set `over`, to cancel. The other fields are the engine thread's."""

    def __init__(self, request: Request, courier: Courier, address: object = None) -> None:
        self.request = request
        self.courier = courier
        self.address = address
        self.over = False
        self.cached_tokens: int | None = None  # None until its first choice has started
        self.completion_tokens = 0
        self.choices_left = request.params.n

    @property
    def usage(self) -> Usage:
        return Usage(len(self.request.prompt_token_ids), self.cached_tokens or 0, self.completion_tokens)


class Outbox:
    """Gathers a step's events, so that a reader of many jobs is woken once for them all."""

    def __init__(self) -> None:
        self._letters: defaultdict[Courier, list[Letter]] = defaultdict(list)

    def post(self, job: Job, event: Event) -> None:
        self._letters[job.courier].append((job.address, event))

    def fail(self, job: Job, error: Exception) -> None:
        if not job.over:
            job.over = True
            self.post(job, ErrorEvent(error))

    def send(self) -> None:
        while self._letters:
            courier, letters = self._letters.popitem()
            courier(letters)


class Choice:
    """One sequence. What takes memory is made on first use, so that a long queue is cheap."""

    def __init__(self, job: Job, index: int, outbox: Outbox) -> None:
        self.job = job
        self.index = index
        self.table = PageTable()
        self.written = 0  # the tokens whose KV is in the table
        self.finished = False
        self.scoring = index == 0 and job.request.params.prompt_logprobs is not None
        self._request = job.request
        self._outbox = outbox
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
    def unwritten(self) -> int:
        """The tokens that prefill still owes."""
        return len(self.token_ids) - 1 - self.written

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self._request.prompt_token_ids)

    @property
    def tokens_left(self) -> int:
        return self._request.max_tokens - self.generated

    def member(self, whole_text: bool = False) -> Member:
        row, draw = Row(self.written, self.table.pages), self._request.draw_for(self.index)
        prompt_length = len(self._request.prompt_token_ids)
        mask = self._grammar.mask if self._grammar else None
        if whole_text or draw.penalized:
            return Member(row, self.token_ids[:], draw, prompt_length, mask)
        return Member(row, self.token_ids[-1:], draw, mask=mask)

    def take(self, run: Run) -> int:
        """Report what a pass picked, up to the end of the reply, and count the tokens."""
        self._drafted += run.drafted
        for index, pick in enumerate(run.picks):
            if not self.active:
                return index
            self._accepted += index + 1 < len(run.picks)
            if not self._take(pick):
                return index
        return len(run.picks)

    def take_scores(self, start: int, picks: list[Pick]) -> None:
        """Keep the logprobs of the prompt tokens that follow position `start`."""
        if fault := next((pick.fault for pick in picks if pick.fault), None):
            self._outbox.fail(self.job, KernelError(fault))
            return
        tokenizer = self._request.tokenizer
        self._prompt_logprobs[start:] = [pack_logprobs(pick, tokenizer) for pick in picks]

    def end_prefill(self) -> None:
        """Report the prompt's scores. If no reply is wanted, that finishes all choices of the job."""
        job = self.job
        if self.scoring:
            self._outbox.post(job, PromptEvent(self._prompt_logprobs))
            self.scoring = False
        if not self._request.max_tokens:
            for index in range(self._request.params.n):
                self._outbox.post(job, FinishEvent(index, "length", None, job.usage))
            job.over = True

    def _take(self, pick: Pick) -> bool:
        """False if the pick is a failure, which ends the whole job."""
        job, reply = self.job, self._reply
        if self._grammar and self._grammar.error:
            self._outbox.fail(job, self._grammar.error)
            return False
        if pick.fault:
            self._outbox.fail(job, KernelError(pick.fault))
            return False
        self.token_ids.append(pick.token)
        self.written += 1
        job.completion_tokens += 1
        text = reply.add(pick.token)
        if self._grammar and not reply.finish_reason:
            self._grammar.consume(pick.token)
        logprobs = None if pick.logprob is None else pack_logprobs(pick, self._request.tokenizer)
        self._outbox.post(job, TokenEvent(self.index, pick.token, text, logprobs, bool(reply.finish_reason)))
        if reply.finish_reason:
            ending = (
                reply.finish_reason,
                reply.stop_reason,
                job.usage,
                Acceptance(self._drafted, self._accepted),
            )
            self._outbox.post(job, FinishEvent(self.index, *ending))
            self.finished = True
            job.choices_left -= 1
            if not job.choices_left:
                job.over = True
        return True

    @cached_property
    def _reply(self) -> Reply:
        return Reply(self._request)

    @cached_property
    def _grammar(self) -> Grammar | None:
        return self._request.grammar.copy() if self._request.grammar else None
