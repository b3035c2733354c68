"""What each op waits for and posts, and where its warps meet. It mirrors kernels/decode/.

The proofs in mail.py and order.py know nothing of ops but what this file tells them.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from legato.plan.abi import BLOCK_ROWS, MESSAGE_WORDS, Op
from legato.plan.check.regimes import Regimes
from legato.plan.check.table import Placed
from legato.plan.program import Program


class Kind(NamedTuple):
    """A kind of value that crosses SMs."""

    name: str
    words: str = "activations"  # what a word holds, and so where its tag lies
    sets: int = 1  # copies of the mailbox, which steps use in turn


STREAM = Kind("stream")
QKV = Kind("qkv")
PARTIALS = Kind("partials", "partial sums")
ATTENDED = Kind("attended")
MIXED = Kind("mixed")
GATED = Kind("gated")
VOTES = Kind("votes", "votes", sets=2)


class Span(NamedTuple):
    """Words, counted from the start of a mailbox, and the regimes in which they are touched."""

    start: int
    stop: int
    regimes: int


Spans = tuple[Span, ...]


class Access(NamedTuple):
    """A wait for part of a value, or a post of one."""

    kind: Kind
    layer: int
    mailbox: int
    tag: int
    spans: Spans


class Sync(Enum):
    """How an action's warps keep step, which decides what its posts prove."""

    BARRIER = auto()  # all finish waiting before any posts
    EACH_WARP = auto()  # each hears from every writer, then posts its own part of each span
    NONE = auto()


class Action(NamedTuple):
    """A task, or one unit of it: it waits, then posts."""

    placed: Placed
    regimes: int  # in the others it is skipped, barriers and all
    sync: Sync
    wait: Access | None = None
    posts: tuple[Access, ...] = ()


class _Projection(NamedTuple):
    source: Kind
    target: Kind | None
    block_words: int = BLOCK_ROWS  # posted for each block of rows
    layers_ahead: int = 0  # of the target


_PROJECTIONS = {
    Op.QKV: _Projection(STREAM, QKV),
    Op.OUT: _Projection(ATTENDED, MIXED),
    Op.GATE_UP: _Projection(MIXED, GATED, block_words=BLOCK_ROWS // 2),
    Op.DOWN: _Projection(GATED, STREAM, layers_ahead=1),
    Op.HEAD: _Projection(STREAM, None),
}


class Effects:
    def __init__(self, program: Program, regimes: Regimes) -> None:
        self._mixer = program.spec.layers[0].mixer
        self._splits = program.splits
        self._workers = program.machine.workers
        self._guards, self._always = regimes.guards, regimes.always
        self._by_op: dict[Op, Callable[[Placed], Iterator[Action]]] = {
            **dict.fromkeys(_PROJECTIONS, self._project),
            Op.EMBED: self._embed,
            Op.ATTEND: self._attend,
            Op.MERGE: self._merge,
            Op.LISTEN: lambda placed: iter(()),
            Op.SAMPLE: self._sample,
        }
        # Spans repeat from layer to layer.
        self._run = cache(lambda first, count, words: self._span(first, count, words, self._always))
        self._unit = cache(self._unit_spans)
        self._head = cache(self._head_spans)

    def of(self, queue: list[Placed]) -> list[Action]:
        return [action for placed in queue for action in self._by_op[placed.task.op](placed)]

    def _embed(self, placed: Placed) -> Iterator[Action]:
        task = placed.task
        post = Access(STREAM, 0, task.target, task.target_tag, self._run(task.first, task.count, BLOCK_ROWS))
        yield Action(placed, self._always, Sync.NONE, posts=(post,))

    def _project(self, placed: Placed) -> Iterator[Action]:
        task = placed.task
        source, target, block_words, layers_ahead = _PROJECTIONS[task.op]
        wait = Access(source, task.layer, task.source, task.source_tag, self._run(0, task.columns, 1))
        if not task.count:  # it still polls, but reaches no barrier
            yield Action(placed, self._always, Sync.NONE, wait)
        elif target is None:
            yield Action(placed, self._always, Sync.BARRIER, wait)
        else:
            spans = self._run(task.first, task.count, block_words)
            post = Access(target, task.layer + layers_ahead, task.target, task.target_tag, spans)
            yield Action(placed, self._always, Sync.BARRIER, wait, (post,))

    def _attend(self, placed: Placed) -> Iterator[Action]:
        task = placed.task
        for unit in range(task.first, task.first + task.count):
            active, heads, finished, partial = self._unit(unit, task.window)
            posts = []
            if finished:
                posts.append(Access(ATTENDED, task.layer, task.target, task.target_tag, finished))
            if partial:
                posts.append(Access(PARTIALS, task.layer, task.partials, task.target_tag, partial))
            wait = Access(QKV, task.layer, task.source, task.source_tag, heads)
            yield Action(placed, active, Sync.BARRIER, wait, tuple(posts))

    def _merge(self, placed: Placed) -> Iterator[Action]:
        task = placed.task
        if merged := self._guards[task.window].merged:
            for head in range(task.first, task.first + task.count):
                partial, finished = self._head(head, task.window)
                wait = Access(PARTIALS, task.layer, task.source, task.source_tag, partial)
                post = Access(ATTENDED, task.layer, task.target, task.target_tag, finished)
                yield Action(placed, merged, Sync.EACH_WARP, wait, (post,))

    def _sample(self, placed: Placed) -> Iterator[Action]:
        task = placed.task
        mine, everyones = (
            self._run(placed.worker, 1, MESSAGE_WORDS),
            self._run(0, self._workers, MESSAGE_WORDS),
        )
        post = Access(VOTES, task.layer, task.target, 1, mine)
        wait = Access(VOTES, task.layer, task.source, 1, everyones)
        yield Action(placed, self._always, Sync.BARRIER, posts=(post,))
        yield Action(placed, self._always, Sync.BARRIER, wait)

    def _unit_spans(self, unit: int, window: int) -> tuple[int, Spans, Spans, Spans]:
        """When a unit runs; the heads that it waits for; its finished output; its partial one."""
        mixer, guards = self._mixer, self._guards[window]
        split, kv_head = divmod(unit, mixer.kv_heads)
        active, first_query = guards.active[split], kv_head * mixer.group
        heads = self._span(first_query, mixer.group, mixer.head_dim, active)
        for new in (mixer.heads + kv_head, mixer.heads + mixer.kv_heads + kv_head):
            heads += self._span(new, 1, mixer.head_dim, guards.holds_newest[split])
        finished = self._span(first_query, mixer.group, mixer.head_dim, active & ~guards.merged)
        queries = range(first_query, first_query + mixer.group)
        partial = tuple(span for head in queries for span in self._partial(head, split, window))
        return active, heads, finished, partial

    def _head_spans(self, head: int, window: int) -> tuple[Spans, Spans]:
        """What MERGE waits for, and what it posts."""
        partial = tuple(span for split in range(self._splits) for span in self._partial(head, split, window))
        return partial, self._span(head, 1, self._mixer.head_dim, self._guards[window].merged)

    def _partial(self, head: int, split: int, window: int) -> Spans:
        guards = self._guards[window]
        words = 2 * (self._mixer.head_dim + 2)  # the outputs, the maximum and the total, each with a tag
        return self._span(head * self._splits + split, 1, words, guards.active[split] & guards.merged)

    @staticmethod
    def _span(first: int, count: int, words: int, regimes: int) -> Spans:
        """`count` items of `words` words each, or nothing if that is empty."""
        return (Span(first * words, (first + count) * words, regimes),) if count and regimes else ()
