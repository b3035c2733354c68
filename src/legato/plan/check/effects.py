"""The terms in which each op in plan/ops declares what it reads and writes, and where its warps meet.

The proofs know nothing else of an op, and emulator/effects.py holds the kernel to the same declarations.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from legato.plan.abi import MESSAGE_WORDS, NONE, Task
from legato.plan.check.cases import Cases, Splitting
from legato.plan.check.table import Placed
from legato.plan.program import Program

_Result = TypeVar("_Result")


class Encoding(NamedTuple):
    """What the elements of a value look like in its mailbox."""

    name: str
    element_bytes: int
    tagged: bool  # by step and stage
    exchanged: bool = False  # each rank posts them to every inbox, and a wait is for all ranks' copies


ACTIVATIONS = Encoding("tagged bf16", 4, tagged=True)
SUMS = Encoding("tagged float32", 8, tagged=True)
COUNTED = Encoding("plain bf16", 2, tagged=False)
MESSAGES = Encoding("messages", 4 * MESSAGE_WORDS, tagged=False)  # they carry their round instead
TERMS, HEADS, SUMMARIES = (local._replace(exchanged=True) for local in (SUMS, ACTIVATIONS, MESSAGES))


class Span(NamedTuple):
    """Elements, counted from the start of a batch row, and the cases in which they are touched."""

    start: int
    stop: int
    cases: int


Spans = tuple[Span, ...]


class Place(NamedTuple):
    """Where a task takes a value to be."""

    mailbox: int
    tag: int
    pitch: int  # elements from one batch row to the next
    encoding: Encoding

    @property
    def address(self) -> tuple[bool, int]:
        """Tells a mailbox of the inbox from one of the mail."""
        return self.encoding.exchanged, self.mailbox

    def __str__(self) -> str:
        tag = f"tag {self.tag} and " if self.encoding.tagged else ""
        return f"{'inbox ' * self.encoding.exchanged}word {self.mailbox} with {tag}pitch {self.pitch}"


class Access(NamedTuple):
    """A wait for part of a value, or a post of one. A post with no spans is only a signal."""

    value: str
    place: Place
    spans: Spans
    optional: Spans = ()  # what it may also touch, depending on the drafts or the routing
    vanishes: bool = False  # under some routings nobody posts the value, and the task goes on without it
    is_nominal: bool = False  # the drafts may give these spans to another task of its stage

    @property
    def is_heard(self) -> bool:
        """Whether the task's posts are sure to follow this wait."""
        return bool(self.spans) and not self.vanishes


class KvAccess(NamedTuple):
    """Of its task's state. An element is one split of one KV head of a row: split * kv_heads + head."""

    reads: Spans = ()
    appends: Spans = ()  # of the row's newest position


class Action(NamedTuple):
    """A task, or a part of SAMPLE. It waits, then posts, perhaps many times over.

    No warp posts before it has heard from some writer of each value that `is_heard`, itself or across a
    barrier: if the value is exchanged, from one on every rank. Once all the posts to its own rank have
    landed, no warp is still reading those values, nor their optional spans.
    """

    placed: Placed
    waits: tuple[Access, ...] = ()
    posts: tuple[Access, ...] = ()
    barrier: bool = False  # it always runs, and its warps meet, with whole values heard, before any post
    kv: KvAccess = KvAccess()
    acquires: bool = False  # as SAMPLE, it awaits its counter only to see the others' KV


class Effects:
    """Asks each task's op for its actions, and lends it the means to write them."""

    def __init__(self, program: Program, queues: list[list[Placed]]) -> None:
        kinds = {(placed.task.shape, placed.task.window) for queue in queues for placed in queue}
        splittings = (Splitting.of(program.head_shapes[shape], window) for shape, window in kinds)
        cases = Cases(splittings, program.width, program.query_tile_rows)
        self.program, self.cases = program, cases
        self.gemv_input = ACTIVATIONS if program.width == 1 else COUNTED
        self.place = cache(lambda at, tag, pitch, kind: Place(at, tag * kind.tagged, pitch, kind))
        self.always = cache(lambda first, count, elements: span(first, count, elements, cases.always))
        self._known: dict[Hashable, Any] = {}

    def of(self, placed: Placed) -> list[Action]:
        return placed.stage.effects(placed, self)

    def once(self, compute: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """`compute(cases, *arguments)`. Spans repeat from layer to layer, and are matched only once."""
        if (key := (compute, arguments)) not in self._known:
            self._known[key] = compute(self.cases, *arguments)
        known: _Result = self._known[key]
        return known

    def wait(
        self, task: Task, value: str, encoding: Encoding, pitch: int, spans: Spans
    ) -> tuple[Access, ...]:
        if not spans:
            return ()
        mailbox = task.exchange if encoding.exchanged else task.source
        return (Access(value, self.place(mailbox, task.source_tag, pitch, encoding), spans),)

    def post(self, task: Task, value: str, encoding: Encoding, spans: Spans) -> tuple[Access, ...]:
        if not spans and (encoding is not COUNTED or task.signal == NONE):
            return ()
        mailbox = task.exchange if encoding.exchanged else task.target
        return (Access(value, self.place(mailbox, task.target_tag, task.pitch, encoding), spans),)


def span(first: int, count: int, elements: int, cases: int) -> Spans:
    """`count` items of `elements` elements each, or nothing if that is empty."""
    return (Span(first * elements, (first + count) * elements, cases),) if count and cases else ()
