"""What each op waits for and posts, and where its warps meet. It mirrors kernels/decode/.

The proofs in mail.py, counters.py, deadlock.py and order.py know nothing of ops but what this file says.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from legato.plan.abi import BLOCK_ROWS, MESSAGE_WORDS, NONE, PROJECTIONS, SUM_AFTER, Op, Task
from legato.plan.check.regimes import Regimes
from legato.plan.check.routing import expert_blocks, nominal_share
from legato.plan.check.table import Placed
from legato.plan.layout import expert_pitch, round_up
from legato.plan.program import Program


class Encoding(NamedTuple):
    """What the elements of a value look like in its mailbox."""

    name: str
    element_bytes: int
    tagged: bool  # by step and layer
    exchanged: bool = False  # each rank posts them to every inbox, and a wait is for all ranks' copies


ACTIVATIONS = Encoding("tagged bf16", 4, tagged=True)
SUMS = Encoding("tagged float32", 8, tagged=True)
COUNTED = Encoding("plain bf16", 2, tagged=False)
MESSAGES = Encoding("messages", 4 * MESSAGE_WORDS, tagged=False)  # they carry their round instead
TERMS, HEADS, SUMMARIES = (local._replace(exchanged=True) for local in (SUMS, ACTIVATIONS, MESSAGES))


class Span(NamedTuple):
    """Elements, counted from the start of a batch row, and the regimes in which they are touched."""

    start: int
    stop: int
    regimes: int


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

    value: tuple[str, int]  # its name and layer
    place: Place
    spans: Spans
    borrowed: Spans = ()  # what the wait may also need, in cases that no regime tells
    vanishes: bool = False  # under some routings nobody posts the value, and the task goes on without it

    @property
    def is_heard(self) -> bool:
        """Whether the task's posts are sure to follow this wait."""
        return bool(self.spans) and not self.vanishes


class Action(NamedTuple):
    """A task, or a part of SAMPLE. It waits, then posts, perhaps many times over.

    No warp posts before it has heard from some writer of each value that `is_heard`, itself or across a
    barrier: if the value is exchanged, from one on every rank. Once all the posts to its own rank have
    landed, no warp is still reading those values, nor what it borrows of them.
    """

    placed: Placed
    waits: tuple[Access, ...] = ()
    posts: tuple[Access, ...] = ()
    barrier: bool = False  # it always runs, and its warps meet, with whole values heard, before any post


class _Projection(NamedTuple):
    source: str
    target: str | None
    encoding: Encoding | None = None  # of the target, unless that is the input of a projection
    block_elements: int = BLOCK_ROWS  # posted for each block of rows
    layers_ahead: int = 0  # of the target


_PROJECTIONS = {
    Op.QKV: _Projection("stream", "qkv", ACTIVATIONS),
    Op.OUT: _Projection("attended", "mixed"),
    Op.GATE_UP: _Projection("mixed", "gated", block_elements=BLOCK_ROWS // 2),
    Op.DOWN: _Projection("gated", "stream", layers_ahead=1),
    Op.ROUTER: _Projection("mixed", "scores", SUMS),
    Op.EXPERT_GATE_UP: _Projection("mixed", "chosen", block_elements=BLOCK_ROWS // 2),
    Op.EXPERT_DOWN: _Projection("chosen", "stream", layers_ahead=1),
    Op.HEAD: _Projection("stream", None),
}


class _Sum(NamedTuple):
    terms: str
    target: str
    layers_ahead: int = 0  # of the target


_SUMS = {
    Op.SUM_EMBED: _Sum("embedding terms", "stream"),
    Op.SUM_OUT: _Sum("mixer terms", "mixed"),
    Op.SUM_DOWN: _Sum("mlp terms", "stream", layers_ahead=1),
}


class Effects:
    def __init__(self, program: Program, regimes: Regimes) -> None:
        self._mixer, self._experts = program.spec.layers[0].mixer, program.spec.experts
        self._splits, self._workers = program.splits, program.machine.workers
        self._regimes, self._speculative = regimes, program.speculative
        self._has_ranks = program.ranks > 1
        self._splits_experts = bool(self._experts and self._experts.holders > 1)
        # The queries and keys that a norm takes together, if any does.
        mixer = self._mixer
        self._normed_width = (mixer.q_width + mixer.kv_width) * (mixer.qk_norm and mixer.qk_norm_whole)
        self._exchanges_heads = self._has_ranks and self._normed_width > 0
        self._inputs = ACTIVATIONS if program.width == 1 else COUNTED
        self._record = self._mixer.head_dim + 2  # a split's outputs for one head, its maximum and its total
        self._partials_pitch = self._mixer.heads * self._splits * self._record
        self._by_op: dict[Op, Callable[[Placed], list[Action]]] = {
            **dict.fromkeys(PROJECTIONS, self._project),
            **dict.fromkeys(_SUMS, self._sum),
            Op.EMBED: self._embed,
            Op.ATTEND: self._attend,
            Op.MERGE: self._merge,
            Op.ROUTE: self._route,
            Op.LISTEN: lambda placed: [],
            Op.SAMPLE: self._sample,
        }
        # These repeat from layer to layer.
        self._place = cache(lambda at, tag, pitch, kind: Place(at, tag * kind.tagged, pitch, kind))
        self._run = cache(lambda first, count, elements: _span(first, count, elements, regimes.always))
        self._units, self._heads = cache(self._unit_spans), cache(self._head_spans)
        self._slots, self._earlier_heads = cache(self._slot_spans), cache(self._earlier_head_spans)

    def of(self, queue: list[Placed]) -> list[Action]:
        return [action for placed in queue for action in self._by_op[placed.task.op](placed)]

    def _embed(self, placed: Placed) -> list[Action]:
        task = placed.task
        rows = self._run(task.first, task.count, BLOCK_ROWS)
        if self._has_ranks:
            return [Action(placed, posts=self._post_terms(task, rows))]
        return [Action(placed, posts=self._post(task, ("stream", 0), self._inputs, rows))]

    def _project(self, placed: Placed) -> list[Action]:
        task = placed.task
        source, target, encoding, block_elements, layers_ahead = _PROJECTIONS[task.op]
        pitch, awaited = task.columns, self._run(0, task.columns, 1)
        posted = self._run(task.first, task.count, block_elements)
        if self._experts and task.op is Op.EXPERT_GATE_UP:
            # Other routings move the bounds between the shares, and no proof relies on where those lie.
            posted = self._slots(nominal_share(task, self._experts), block_elements)
        elif self._experts and task.op is Op.EXPERT_DOWN:
            pitch = self._experts.chosen * expert_pitch(self._experts)
            awaited = self._slots(range(self._experts.chosen * expert_blocks(self._experts)), BLOCK_ROWS // 2)
        posts: tuple[Access, ...] = ()
        if self._has_ranks and task.op in SUM_AFTER:
            posts = self._post_terms(task, posted)
        elif target:
            posts = self._post(task, (target, task.layer + layers_ahead), encoding or self._inputs, posted)
        if self._exchanges_heads and task.op is Op.QKV:
            start = task.first * BLOCK_ROWS
            normed = max(0, min(task.count * BLOCK_ROWS, self._normed_width - start))
            posts += self._post(task, ("queries and keys", task.layer), HEADS, self._run(start, normed, 1))
        waits = self._wait(task, source, self._inputs, pitch, awaited)
        if self._splits_experts:
            # In that build, a projection with nothing to multiply skips its wait and its barrier.
            if not posted:
                return [Action(placed, posts=posts)]
            if task.op is Op.EXPERT_GATE_UP:
                return [Action(placed, (waits[0]._replace(spans=(), borrowed=awaited),), posts)]
            if task.op is Op.EXPERT_DOWN:
                return [Action(placed, (waits[0]._replace(vanishes=True),), posts)]
        # With no blocks it still polls, and may reach no barrier.
        return [Action(placed, waits, posts, barrier=bool(posted))]

    def _sum(self, placed: Placed) -> list[Action]:
        """Each warp hears its own batch rows, so none speaks for another."""
        task = placed.task
        terms, target, layers_ahead = _SUMS[task.op]
        rows = self._run(task.first, task.count, BLOCK_ROWS)
        waits = self._wait(task, terms, TERMS, task.pitch, rows)
        posts = self._post(task, (target, task.layer + layers_ahead), self._inputs, rows)
        return [Action(placed, waits, posts)]

    def _attend(self, placed: Placed) -> list[Action]:
        task, mixer = placed.task, self._mixer
        heads, normed, finished, partial = self._units(task.first, task.count, task.window)
        posts = self._post(task, ("attended", task.layer), self._inputs, finished)
        if partial:
            place = self._place(task.partials, task.source_tag, self._partials_pitch, SUMS)
            posts += (Access(("partials", task.layer), place, partial),)
        pitch = mixer.q_width + 2 * mixer.kv_width
        waits = self._wait(task, "qkv", ACTIVATIONS, pitch, heads)
        waits += self._wait(task, "queries and keys", HEADS, pitch, normed)
        if self._speculative:
            earlier = self._earlier_heads(task.first, task.count)
            waits = tuple(wait._replace(borrowed=spans) for wait, spans in zip(waits, earlier, strict=False))
        return [Action(placed, waits, posts)]

    def _merge(self, placed: Placed) -> list[Action]:
        task = placed.task
        partial, finished = self._heads(task.first, task.count, task.window)
        waits = self._wait(task, "partials", SUMS, self._partials_pitch, partial)
        return [Action(placed, waits, self._post(task, ("attended", task.layer), self._inputs, finished))]

    def _route(self, placed: Placed) -> list[Action]:
        scores = round_up(self._experts.count, BLOCK_ROWS) if self._experts else 0
        waits = self._wait(placed.task, "scores", SUMS, scores, self._run(0, scores, 1))
        return [Action(placed, waits, barrier=True)]

    def _sample(self, placed: Placed) -> list[Action]:
        """The first round, which every row has. Later ones are like it, in a row's two sets by turns."""
        task, pitch = placed.task, 2 * self._workers
        place = self._place(task.target, 0, pitch, MESSAGES)
        post = Access(("messages", task.layer), place, self._run(placed.worker, 1, 1))
        vote = Action(placed, posts=(post,), barrier=True)
        votes = self._wait(task, "messages", MESSAGES, pitch, self._run(0, self._workers, 1))
        if not self._has_ranks:
            return [vote, Action(placed, votes, barrier=True)]
        summary = self._wait(task, "summaries", SUMMARIES, 2, self._run(0, 1, 1))
        spoken = summary if placed.worker == 0 else ()
        return [vote, Action(placed, votes, spoken, barrier=True), Action(placed, summary, barrier=True)]

    def _wait(
        self, task: Task, name: str, encoding: Encoding, pitch: int, spans: Spans
    ) -> tuple[Access, ...]:
        if not spans:
            return ()
        mailbox = task.exchange if encoding.exchanged else task.source
        return (Access((name, task.layer), self._place(mailbox, task.source_tag, pitch, encoding), spans),)

    def _post(
        self, task: Task, value: tuple[str, int], encoding: Encoding, spans: Spans
    ) -> tuple[Access, ...]:
        if not spans and (encoding is not COUNTED or task.signal == NONE):
            return ()
        mailbox = task.exchange if encoding.exchanged else task.target
        return (Access(value, self._place(mailbox, task.target_tag, task.pitch, encoding), spans),)

    def _post_terms(self, task: Task, rows: Spans) -> tuple[Access, ...]:
        return self._post(task, (_SUMS[SUM_AFTER[task.op]].terms, task.layer), TERMS, rows)

    def _slot_spans(self, blocks: range, block_elements: int) -> Spans:
        """Where these blocks of a row's chosen experts have their activations."""
        assert self._experts
        each, pitch = expert_blocks(self._experts), expert_pitch(self._experts)
        spans = []
        for slot in range(blocks.start // each, (blocks.stop - 1) // each + 1):
            first, stop = max(blocks.start - slot * each, 0), min(blocks.stop - slot * each, each)
            start = slot * pitch
            spans.append(
                Span(start + first * block_elements, start + stop * block_elements, self._regimes.always)
            )
        return tuple(spans)

    def _unit_spans(self, first: int, count: int, window: int) -> tuple[Spans, Spans, Spans, Spans]:
        """What these units await in the mail, and in the inbox; their finished and their partial outputs."""
        mixer, guards = self._mixer, self._regimes.guards[window]
        heads: list[Span] = []
        normed: list[Span] = []
        finished: list[Span] = []
        partial: list[Span] = []
        for unit in range(first, first + count):
            slot, kv_head = divmod(unit, mixer.kv_heads)
            active = self._regimes.in_slot(slot, guards.active)
            newest = self._regimes.in_slot(slot, guards.holds_newest)
            queries = range(kv_head * mixer.group, (kv_head + 1) * mixer.group)
            heads += _span(queries.start, mixer.group, mixer.head_dim, active)
            normed += _span(0, self._normed_width, 1, active)
            for new in (mixer.heads + kv_head, mixer.heads + mixer.kv_heads + kv_head):
                heads += _span(new, 1, mixer.head_dim, newest)
            finished += _span(queries.start, mixer.group, mixer.head_dim, active & ~guards.merged)
            for split, rows in self._regimes.splits_of(slot).items():
                partial += (span for head in queries for span in self._partial(head, split, window, rows))
        return *self._by_memory(heads, normed), tuple(finished), tuple(partial)

    def _earlier_head_spans(self, first: int, count: int) -> tuple[Spans, Spans]:
        """What these units may wait for in the earlier rows of a sequence, whose KV is not cached yet.

        They do so only for a bundle that they go on to post for, and those rows are live whenever it is.
        """
        mixer, always = self._mixer, self._regimes.always
        heads: list[Span] = []
        for kv_head in {unit % mixer.kv_heads for unit in range(first, first + count)}:
            for new in (mixer.heads + kv_head, mixer.heads + mixer.kv_heads + kv_head):
                heads += _span(new, 1, mixer.head_dim, always)
        return self._by_memory(heads, [*_span(0, self._normed_width, 1, always)])

    def _by_memory(self, heads: list[Span], normed: list[Span]) -> tuple[Spans, Spans]:
        """Those in the mail, and those in the inbox, where a norm over several ranks finds its heads."""
        return (tuple(heads), tuple(normed)) if self._has_ranks else ((*heads, *normed), ())

    def _head_spans(self, first: int, count: int, window: int) -> tuple[Spans, Spans]:
        """What MERGE waits for, and what it posts."""
        partial: list[Span] = []
        finished: list[Span] = []
        for item in range(first, first + count):
            row, head = divmod(item, self._mixer.heads)
            rows = self._regimes.of_row(row)
            for split in range(self._splits):
                partial += self._partial(head, split, window, rows)
            finished += _span(head, 1, self._mixer.head_dim, rows & self._regimes.guards[window].merged)
        return tuple(partial), tuple(finished)

    def _partial(self, head: int, split: int, window: int, rows: int) -> Spans:
        guards = self._regimes.guards[window]
        return _span(
            head * self._splits + split, 1, self._record, rows & guards.active[split] & guards.merged
        )


def _span(first: int, count: int, elements: int, regimes: int) -> Spans:
    """`count` items of `elements` elements each, or nothing if that is empty."""
    return (Span(first * elements, (first + count) * elements, regimes),) if count and regimes else ()
