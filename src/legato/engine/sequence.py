"""One choice of one request, as the scheduler runs it."""

from array import array
from dataclasses import replace
from functools import cached_property, partial

from legato.backends.protocol import (
    Awaited,
    PrefillInput,
    SampledToken,
    SamplingMetadata,
    Scoring,
    SequenceInput,
    StepOutput,
)
from legato.engine.cache.manager import Allocation
from legato.engine.constraint import Constraint
from legato.engine.events import FinishEvent, PromptEvent, TokenEvent
from legato.engine.outputs import Acceptance, PackedLogprobs
from legato.engine.reply import Reply, pack_logprobs
from legato.engine.sequence_group import EventBuffer, SequenceGroup
from legato.errors import InputError, KernelError
from legato.plan.abi import PAGE_POSITIONS


class Sequence:
    """What takes memory is made on first use, so that a long queue is cheap."""

    allocation: Allocation  # while it is running

    def __init__(self, group: SequenceGroup, index: int, events: EventBuffer, arrival: int) -> None:
        self.group = group
        self.request = group.request
        self.index = index
        self.rank = group.request.priority, arrival  # among its caller's, the least goes first
        self.place = arrival  # among all callers'; see priority.py
        self.computed = 0  # the leading tokens whose state is in the cache
        # Prefill computes so many, and the decode path the rest, however often the sequence is preempted.
        self.prefill_length = group.request.prompt_length
        self.prefills_alone = False  # a pass that it shared has run out of memory
        self.finished = False
        self.scoring = index == 0 and group.request.params.prompt_logprobs is not None
        self.awaited: Awaited | None = None  # prefill is sampling the last of `token_ids`
        self._events = events
        self._compared = arrival, 0  # a sequence's arrival, and so many leading tokens that it has too
        self._has_masks = False  # in the running launch
        self._awaits_mask = False
        self._drafted = self._accepted = self._rounds = 0
        self._prompt_logprobs: list[PackedLogprobs] = []

    @cached_property
    def token_ids(self) -> "array[int]":
        """The prompt and the reply so far. The last is the next input of decode."""
        return self.request.packed_prompt[:]

    @property
    def active(self) -> bool:
        return not (self.finished or self.group.done)

    @property
    def accepting(self) -> bool:
        """Whether the running launch's next token is of use. One sampled without its mask is dropped."""
        return not (self.finished or self.group.done or self._awaits_mask)

    @property
    def prefill_left(self) -> int:
        return max(0, self.prefill_length - self.computed)

    @property
    def can_follow_prefill(self) -> bool:
        """Whether it can be launched before its awaited token is known.

        Not if that token decides whether the launch needs masks, or if the batch would wait long for one.
        """
        constraint = self.constraint
        must_wait = constraint and (constraint.may_stop_masking or constraint.slow)
        return self.active and self.tokens_left > 0 and not must_wait

    @property
    def replay_left(self) -> int:
        """After its prefill: the tokens that it had decoded before it was preempted, and has yet to again."""
        return len(self.token_ids) - 1 - self.computed

    @property
    def reusable(self) -> int:
        """The leading tokens that may come from the prefix cache. One to sample after must run."""
        return 0 if self.scoring else min(self.prefill_length, len(self.token_ids) - 1)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.request.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.generated

    def needs_next_page_of(self, other: "Sequence") -> bool:
        """Whether the page that `other` prefills next is one of its own, which it could then find cached."""
        start = other.computed // PAGE_POSITIONS * PAGE_POSITIONS
        end, ids, other_ids = start + PAGE_POSITIONS, self.token_ids, other.token_ids
        if end > min(self.reusable, other.prefill_length) or ids[start:end] != other_ids[start:end]:
            return False
        known = self._compared[1] if self._compared[0] == other.rank[1] else 0
        if self.request.cache_salt != other.request.cache_salt or ids[known:start] != other_ids[known:start]:
            return False
        self._compared = other.rank[1], end
        return True

    def to_prefill(self, count: int) -> PrefillInput:
        """Its next `count` tokens. If they end the text so far, the token after them is sampled."""
        start, stop, request = self.computed, self.computed + count, self.request
        sample = self.to_input() if stop == len(self.token_ids) and request.max_tokens else None
        scoring = None
        if self.scoring:
            following = self.token_ids[start + 1 : stop + 1]
            scoring = Scoring(following, request.params.prompt_logprobs or 0, request.sampling.vocab_limit)
        row, after = self.allocation.row(start), self.token_ids[stop : stop + 1]
        return PrefillInput(row, self.token_ids[start:stop], sample, scoring, *after)

    def to_input(self, whole_text: bool = False) -> SequenceInput:
        """For the next launch."""
        row, sampling = self.allocation.row(len(self.token_ids) - 1), self._sampling
        self._has_masks = self._awaits_mask = False
        if self.constraint and self.constraint.may_drop_tokens:
            row = replace(row, anchor=row.position)
        if whole_text or sampling.penalized:
            token_ids, prompt_length = self.token_ids[:], self.request.prompt_length
        else:
            token_ids, prompt_length = self.token_ids[-1:], 1
        own = SequenceInput(row, token_ids, sampling, prompt_length, awaited=self.awaited)
        if not (constraint := self.constraint) or not constraint.masked:
            return own
        self._has_masks, start = True, self.generated
        return replace(
            own, mask=partial(constraint.mask, start), fast_forward=partial(constraint.fast_forward, start)
        )

    def await_token(self, awaited: Awaited) -> None:
        """Until `stop_awaiting`, it is scheduled as if it had the token that prefill is sampling."""
        self.awaited = awaited
        self.token_ids.append(0)
        _ = self._reply  # made now, so that the token need not wait for it

    def stop_awaiting(self) -> None:
        self.awaited = None
        self.token_ids.pop()

    def add_output(self, output: StepOutput) -> int:
        """Report what a pass sampled, up to the end of the reply. Returns how many tokens were kept."""
        self._drafted += output.drafted
        self._rounds += output.drafted > 0
        for index, sampled in enumerate(output.samples):
            if not (self.accepting and self._admissible(sampled)):
                return index
            self._accepted += index + 1 < len(output.samples)
            self._append(sampled)
        return len(output.samples)

    def add_scores(self, samples: list[SampledToken]) -> None:
        """Keep the logprobs of the prompt tokens after position `computed`."""
        if fault := next((sampled.fault for sampled in samples if sampled.fault), None):
            self._events.fail(self.group, KernelError(fault))
            return
        self._prompt_logprobs[self.computed :] = [pack_logprobs(sampled, self.request) for sampled in samples]

    def end_prefill(self) -> None:
        """Report the prompt's scores. If no reply is wanted, that finishes the whole group."""
        group = self.group
        if self.scoring:
            self._events.add(group, PromptEvent(self._prompt_logprobs))
            self.scoring = False
        if not self.request.max_tokens:
            for index in range(self.request.params.n):
                self._events.add(group, FinishEvent(index, "length", None, group.usage))
            group.done = True

    def _admissible(self, sampled: SampledToken) -> bool:
        """False if the token is a failure, which ends the whole group, or must be sampled again."""
        constraint = self.constraint
        if constraint and constraint.error:
            self._events.fail(self.group, constraint.error)
        elif sampled.ruled_out:
            cause = "bad_words, or the model's own banned tokens, forbid all that the reply's form allows"
            self._events.fail(self.group, InputError(f"{sampled.fault}: {cause}"))
        elif sampled.fault:
            self._events.fail(self.group, KernelError(sampled.fault))
        elif constraint and constraint.refuses(sampled.token):
            self._awaits_mask = True
        else:
            return True
        return False

    def _append(self, sampled: SampledToken) -> None:
        group, request, reply = self.group, self.request, self._reply
        self.computed = len(self.token_ids)
        self.token_ids.append(sampled.token)
        group.completion_tokens += 1
        text = reply.add(sampled.token)
        logprobs = None if sampled.logprob is None else pack_logprobs(sampled, request)
        event = TokenEvent(
            self.index, sampled.token, text, logprobs, bool(reply.finish_reason), reply.thinking
        )
        if reply.finish_reason:
            self.finished = True
            acceptance = Acceptance(self._drafted, self._accepted, self._rounds)
            finish = FinishEvent(self.index, reply.finish_reason, reply.stop_reason, group.usage, acceptance)
            answer = "".join(reply.answer) if reply.finish_reason == "stop" else None
            self._events.finish(group, [event, finish], answer)
            return
        self._events.add(group, event)
        if self.constraint:
            self.constraint.advance(sampled.token)
            self._awaits_mask = self.constraint.masked and not self._has_masks

    @cached_property
    def _sampling(self) -> SamplingMetadata:
        return self.request.sampling_for(self.index)

    @cached_property
    def _reply(self) -> Reply:
        return Reply(self.request)

    @cached_property
    def constraint(self) -> Constraint | None:
        request = self.request
        budgeted = request.thinking and request.thinking.budget is not None
        needed = request.grammar or budgeted or request.bad_words
        return Constraint(request, self._reply.block) if needed else None
