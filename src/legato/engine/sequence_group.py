"""A submitted request, whose `n` choices each become a sequence, and the way its events reach the caller."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

from legato.engine.cancellation import run_unless
from legato.engine.events import ErrorEvent, Event, Usage
from legato.engine.request import Request

KeyedEvent = tuple[Any, Event]  # a group's `key`, and one of its events
Callback = Callable[[list[KeyedEvent]], None]  # on the engine's threads: it must neither block nor raise


class SequenceGroup:
    """Any thread may set `done`, to cancel. The other fields are the engine loop's, or its validator's."""

    def __init__(self, request: Request, callback: Callback, key: object = None) -> None:
        self.request = request
        self.callback = callback
        self.key = key  # tells apart the groups of one callback
        self.done = False
        self.cached_tokens: int | None = None  # None until its first sequence has started
        self.completion_tokens = 0
        self._unfinished = request.params.n

    @property
    def usage(self) -> Usage:
        return Usage(self.request.prompt_length, self.cached_tokens or 0, self.completion_tokens)

    @cached_property
    def validator(self) -> ThreadPoolExecutor:
        """With a grammar, a thread of the group's own ends its sequences in order, so no other one waits."""
        return ThreadPoolExecutor(1, "legato-check")

    def count_finish(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self.done = True

    def validate_and_finish(self, events: list[Event], answer: str | None) -> None:
        """On the validator's thread."""
        if not self.done:
            try:
                if self.request.grammar and answer is not None:
                    run_unless(lambda: self.done, partial(self.request.grammar.check, answer))
                self.count_finish()
            except CancelledError:
                events = []
            except Exception as error:
                self.done, events = True, [ErrorEvent(error)]
            self.callback([(self.key, event) for event in events])
        if self.done:  # the thread ends with its executor, though the caller may keep thousands of groups
            vars(self).pop("validator", None)


class EventBuffer:
    """Gathers a step's events, so that a reader of many requests is woken once for them all."""

    def __init__(self) -> None:
        self._events: defaultdict[Callback, list[KeyedEvent]] = defaultdict(list)
        self._unchecked: list[tuple[SequenceGroup, list[Event], str | None]] = []
        self.checks: WeakSet[Future[None]] = WeakSet()  # that may still be running

    def add(self, group: SequenceGroup, event: Event) -> None:
        self._events[group.callback].append((group.key, event))

    def finish(self, group: SequenceGroup, events: list[Event], answer: str | None) -> None:
        """A sequence's last events. If it stopped, its `answer` must pass the grammar's check."""
        if group.request.grammar:
            self._unchecked.append((group, events, answer))
        else:
            self._events[group.callback] += ((group.key, event) for event in events)
            group.count_finish()

    def fail(self, group: SequenceGroup, error: Exception) -> None:
        if not group.done:
            group.done = True
            self.add(group, ErrorEvent(error))

    def flush(self) -> None:
        while self._events:
            callback, events = self._events.popitem()
            callback(events)
        while self._unchecked:  # only now, or they could overtake their sequences' earlier events
            group, last_events, answer = self._unchecked.pop(0)
            self.checks.add(group.validator.submit(group.validate_and_finish, last_events, answer))
