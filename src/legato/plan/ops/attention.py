"""ATTEND takes one KV head's queries against one split of the positions, and MERGE joins the splits."""

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import NamedTuple

from legato.model.cost import kv_position_bytes
from legato.model.graph import Graph, KvState, Node
from legato.model.spec import ROPE_PAIRS_MULTIPLE, AttentionSpec
from legato.plan.abi import CONSUMER_WARPS, HEAD_DIMS, MAX_DEPTH, MAX_SLICE_DIM, MAX_SPLITS, NONE, Task
from legato.plan.builder import Part, ProgramBuilder
from legato.plan.check.cases import Cases, Splitting
from legato.plan.check.effects import (
    ACTIVATIONS,
    HEADS,
    SUMS,
    Access,
    Action,
    Effects,
    KvAccess,
    Span,
    Spans,
    span,
)
from legato.plan.check.table import Placed, UnsafeProgramError
from legato.plan.head_shapes import MMA_ROWS, HeadShape, head_shapes, shapes_by_node
from legato.plan.kv_layout import KvLayout
from legato.plan.layout import padded
from legato.plan.program import Program
from legato.plan.stage import Constants, Stage

_OCTET = 8  # the queries that the warps join at a time
_HEAD_PADDING = 8  # elements after each head in shared memory, which keep heads in different banks
_DOTS_BYTES = 2 * CONSUMER_WARPS * 32 * 16  # of each octet: AttentionWork::dots


class _Shape(NamedTuple):
    """All that the effects depend on. Layers that agree on it share their spans."""

    heads: HeadShape
    splitting: Splitting
    normed_width: int
    has_ranks: bool

    @property
    def record(self) -> int:
        """A split's outputs for one head, its maximum and its total."""
        return self.heads.head_dim + 2

    @property
    def partials_pitch(self) -> int:
        return self.heads.heads * self.splitting.splits * self.record


class _UnitSpans(NamedTuple):
    """What some units touch."""

    queries: Spans  # with their gates
    new_kv: Spans
    normed: Spans  # what a norm over all heads reads
    finished: Spans
    partial: Spans


class _Attention(Stage[AttentionSpec]):
    may_idle = True

    @cached_property
    def _window(self) -> int:
        """As a task has it."""
        window = min(self.node.op.window or 0, self.layout.graph.spec.max_positions)
        return window if self.node.op.causal else ~window

    @cached_property
    def _heads(self) -> HeadShape:
        return shapes_by_node(self.layout.graph)[self.node.name]

    @cached_property
    def _shape(self) -> _Shape:
        splitting = Splitting.of(self._heads, self._window)
        ranks = self.layout.graph.spec.split.ranks
        return _Shape(self._heads, splitting, self.node.op.whole_normed_width, ranks > 1)

    def operands(self) -> dict[str, int]:
        return {"window": self._window, "shape": head_shapes(self.layout.graph).index(self._heads)}


class Attend(_Attention, plans=AttentionSpec):
    """An item is a unit: slot * kv_heads + KV head. See `row_shift` for slots.

    One task for each unit means one writer of a KV entry. Without speculation, only its worker reads that.
    """

    item = "unit"

    @cached_property
    def _owner(self) -> Node[AttentionSpec]:
        """The node that writes its KV."""
        return next(node for node in self.layout.graph.of(AttentionSpec) if node.state == self.node.state)

    @cached_property
    def _pitch(self) -> int:
        return sum(self.node.op.projected.values())

    @property
    def _borrows(self) -> bool:
        """Whether its newest keys and values are another layer's, of the same pass."""
        return not (self.node.writes_state or self.node.op.ahead)

    @property
    def reads_late(self) -> Collection[str]:
        """This step's keys and values are not in the cache yet, so it makes them again as their owner did."""
        return self._owner.inputs if self._borrows else ()

    def plan(self, builder: ProgramBuilder) -> None:
        op, name, qkv = self.node.op, self.node.name, builder.values[self.node.inputs[0]]
        builder.query_tile_rows = max(builder.query_tile_rows, self._query_tile_rows(builder.speculative))
        output = builder.gemv_input(name, "attend", padded(op.q_width))
        pitch = 2 * self._shape.partials_pitch  # each is a float32 and a tag
        partials = builder.tagged(f"{name} partials", "partials", pitch)._replace(tag=qkv.tag)
        task = qkv.read_by(builder.add(self))._replace(partials=partials.mailbox)
        for late in self.reads_late:
            task = task._replace(
                other_source=builder.values[late].mailbox, other_tag=builder.values[late].tag
            )
        units = self._units(builder)
        heads = builder.partition(builder.width * op.heads) if self._heads.splits > 1 else []
        # One signal covers both of a worker's tasks.
        merging = {part.worker for part in heads}
        builder.produce(output, task, [part for part in units if part.worker in merging], signals=False)
        builder.produce(output, task, [part for part in units if part.worker not in merging])
        if heads:
            builder.produce(
                output, partials.read_by(builder.add(Merge(self.node, self.layout, "MERGE"))), heads
            )

    def _units(self, builder: ProgramBuilder) -> list[Part]:
        """A short context uses the first units alone: those go to the workers with the least to read.

        A state's unit keeps its worker, so only speculation makes KV cross SMs in a launch.
        """
        heads, state = self._heads, self.node.state
        assert isinstance(state, KvState)
        if state not in builder.state_parts:
            builder.state_parts[state] = builder.partition(heads.splits * heads.kv_heads, lightest_first=True)
        for worker, first, size in builder.state_parts[state] if builder.width == 1 else ():
            first_split_units = max(0, min(size, heads.kv_heads - first))
            builder.load[worker] += (
                first_split_units * kv_position_bytes(state) // heads.kv_heads * heads.span // 2
            )
        return builder.state_parts[state]

    def _query_tile_rows(self, speculative: bool) -> int:
        """Each has a warp to append its KV."""
        return self._heads.query_tile_rows(CONSUMER_WARPS if speculative else 1)

    def operands(self) -> dict[str, int]:
        node, graph = self.node, self.layout.graph
        assert isinstance(node.state, KvState)
        earlier_ropes = graph.ropes[: graph.ropes.index(node.op.rope)]
        owners_norm = self._owner.weights.get("qk_norm") if self._borrows else None
        return super().operands() | {
            "norm_weight": self.layout.offset(node.weights.get("qk_norm")),
            "other_norm_weight": self.layout.offset(owners_norm),
            "bias": self.layout.offset(node.weights.get("sinks")),
            "columns": self.layout.offset(node.weights["kv_scales"]) if node.state.fp8 else 0,
            "state": _kv_layout(graph).first_blocks[node.state],
            "rope": sum(2 * rope.pairs for rope in earlier_ropes) if node.op.rope.pairs else NONE,
        }

    def items(self, program: Program) -> int:
        return self._heads.splits * self._heads.kv_heads

    def refusal(self) -> str | None:
        op = self.node.op
        if op.head_dim not in HEAD_DIMS:
            return f"the kernel supports a head_dim of 64, 128, 256 or 512, not {op.head_dim}"
        if op.group > MMA_ROWS:
            return f"the kernel supports up to {MMA_ROWS} query heads for each KV head, not {op.group}"
        if (rotated := 2 * len(op.rope.inv_freq)) % (2 * ROPE_PAIRS_MULTIPLE):
            return f"the kernel rotates a multiple of {2 * ROPE_PAIRS_MULTIPLE} dimensions, not {rotated}"
        if op.whole_normed_width and (op.head_dim > MAX_SLICE_DIM or self._pitch != _plain_pitch(op)):
            return "the kernel norms all heads together only for plain queries, keys and values of up to 128"
        if op.value_norm and (op.qk_norm_whole or not op.qk_norm):
            return "the kernel norms values only where it norms each query and key"
        if (op.ahead or not op.causal) and (op.gated or op.sinks or op.whole_normed_width):
            return "the kernel lets a draft see later rows, or the model's KV, only in plain attention"
        if (draft := self.layout.graph.spec.draft) and not op.causal and 0 < ~self._window <= draft.drafts:
            return f"the kernel needs a window that holds a draft's whole block, not one of {op.window}"
        if self._borrows and not _makes_the_same_kv(self.node, self._owner, self.layout.graph):
            return "the kernel shares KV only between layers with the same heads, norms, window and RoPE"
        return None

    def constants(self) -> Constants:
        return _constants(self.layout.graph)

    def work_bytes(self, width: int, staged_bytes: int, speculative: bool) -> int:
        """AttentionWork: each warp's float32 part of the outputs, and the staged heads in bf16."""
        op = self.node.op
        queries = self._query_tile_rows(speculative) * op.group
        slice_dim = min(op.head_dim, MAX_SLICE_DIM)
        outputs = 4 * CONSUMER_WARPS * min(op.group, _OCTET) * (slice_dim + _HEAD_PADDING)
        dots = _DOTS_BYTES * -(-queries // _OCTET) // (1 if op.head_dim > slice_dim else CONSUMER_WARPS)
        staged_heads = (1 + op.gated) * queries + 2 * (min(width, MAX_DEPTH) if speculative else 1)
        return max(outputs, dots) + 2 * staged_heads * (op.head_dim + _HEAD_PADDING)

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, name, shape = placed.task, self.node.name, self._shape
        spans = effects.once(_unit_spans, shape, task.first, task.count)
        posts = effects.post(task, name, effects.gemv_input, spans.finished)
        if spans.partial:
            place = effects.place(task.partials, task.source_tag, shape.partials_pitch, SUMS)
            posts += (Access(f"{name} partials", place, spans.partial),)
        kv = effects.once(_kv_access, shape, task.first, task.count)
        if not self.node.op.causal:
            # All rows have the context of the last, so a row's own key may be any unit's. None is appended.
            waits = tuple(wait._replace(is_nominal=True) for wait in self._waits(task, effects))
            return [Action(placed, waits, posts, kv=kv._replace(appends=()))]
        if self.node.writes_state:
            return [Action(placed, self._waits(task, effects), posts, kv=kv)]
        if self.node.op.ahead:
            waits = effects.wait(task, self.node.inputs[0], ACTIVATIONS, self._pitch, spans.queries)
            return [Action(placed, waits, posts, kv=kv._replace(appends=()))]
        return [Action(placed, self._borrowing_waits(task, effects), posts, kv=kv._replace(appends=()))]

    def _waits(self, task: Task, effects: Effects) -> tuple[Access, ...]:
        (qkv,), units = self.node.inputs, (self._shape, task.first, task.count)
        in_mail, in_inbox = effects.once(_awaited_spans, *units)
        waits = effects.wait(task, qkv, ACTIVATIONS, self._pitch, in_mail)
        waits += effects.wait(task, f"{qkv} gathered", HEADS, self._pitch, in_inbox)
        if effects.program.speculative:
            earlier = effects.once(_earlier_spans, *units)
            waits = tuple(wait._replace(optional=spans) for wait, spans in zip(waits, earlier, strict=False))
        return waits

    def _borrowing_waits(self, task: Task, effects: Effects) -> tuple[Access, ...]:
        """The owner's own wait shows that its input has landed, so no proof need rely on this one."""
        units = self._shape, task.first, task.count
        spans = effects.once(_unit_spans, *units)
        borrowed = effects.once(_earlier_spans, *units)[0] if effects.program.speculative else spans.new_kv
        owners_pitch = sum(self._owner.op.projected.values())
        place = effects.place(task.other_source, task.other_tag, owners_pitch, ACTIVATIONS)
        return (
            *effects.wait(task, self.node.inputs[0], ACTIVATIONS, self._pitch, spans.queries),
            Access(self._owner.inputs[0], place, (), optional=borrowed),
        )

    @classmethod
    def check(cls, program: Program, queues: list[list[Placed]]) -> None:
        for splits in {shape.splits for shape in program.head_shapes}:
            if not 1 <= splits <= MAX_SPLITS:
                raise UnsafeProgramError(f"MERGE joins from 1 to {MAX_SPLITS} splits, not {splits}")
            if splits > 1 and Merge not in program.ops:
                raise UnsafeProgramError(f"nothing joins the {splits} splits of attention")
        rows, most = program.query_tile_rows, CONSUMER_WARPS if program.speculative else 1
        if not 1 <= rows <= most:
            raise UnsafeProgramError(f"a query tile has from 1 to {most} rows, not {rows}")
        if (queries := rows * min(shape.group for shape in program.head_shapes)) > MMA_ROWS:
            raise UnsafeProgramError(
                f"a query tile of {rows} needs {queries} rows of an mma, and has {MMA_ROWS}"
            )
        _check_sources(program, [placed for queue in queues for placed in queue if type(placed.stage) is cls])


class Merge(_Attention):
    """An item is row * heads + query head."""

    item = "head"
    polls_64_bit_words = True

    def items(self, program: Program) -> int:
        return program.width * self.node.op.heads

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, name = placed.task, self.node.name
        partial, finished = effects.once(_head_spans, self._shape, task.first, task.count)
        waits = effects.wait(task, f"{name} partials", SUMS, self._shape.partials_pitch, partial)
        return [Action(placed, waits, effects.post(task, name, effects.gemv_input, finished))]


@lru_cache(maxsize=16)
def _kv_layout(graph: Graph) -> KvLayout:
    return KvLayout(graph.kv_states)


@lru_cache(maxsize=16)
def _constants(graph: Graph) -> Constants:
    """Those that all shapes of heads share."""
    return {
        "HEAD_PADDING": _HEAD_PADDING,
        "HEAD_SHAPE_COUNT": len(head_shapes(graph)),
        "HAS_WIDE_HEADS": any(shape.head_dim > MAX_SLICE_DIM for shape in head_shapes(graph)),
        "MOST_JOINED_QUERIES": min(_OCTET, max(shape.group for shape in head_shapes(graph))),
        "ROPE_TABLES": sum(rope.pairs > 0 for rope in graph.ropes),
        "HAS_WINDOWS": any(state.window for state in graph.kv_states),
        "KV_BLOCK_BYTES": _kv_layout(graph).block_bytes,
        "FULL_KV_BLOCKS": _kv_layout(graph).full_blocks,
    }


def _plain_pitch(op: AttentionSpec) -> int:
    return 0 if op.gated else op.q_width + 2 * op.kv_width


def _makes_the_same_kv(node: Node[AttentionSpec], owner: Node[AttentionSpec], graph: Graph) -> bool:
    shapes = shapes_by_node(graph)
    own, its = ((shapes[n.name], n.op.qk_norm, n.op.window, n.op.rope) for n in (node, owner))
    return own == its


def _check_sources(program: Program, tasks: list[Placed]) -> None:
    """`other_source` means shared KV, which may cross SMs only under speculation's counters."""
    writers = {(p.task.state, p.task.first, p.task.count): p for p in tasks if p.stage.node.writes_state}
    for placed in tasks:
        task, is_writer = placed.task, placed.stage.node.writes_state
        if is_writer and task.other_source != NONE:
            raise UnsafeProgramError(f"{placed} has KV of its own, and takes another layer's")
        writer = writers.get((task.state, task.first, task.count))
        if not (is_writer or program.speculative or (writer and writer.worker == placed.worker)):
            raise UnsafeProgramError(f"{placed} reads KV that another SM appends")


def _unit_spans(cases: Cases, shape: _Shape, first: int, count: int) -> _UnitSpans:
    heads, guards = shape.heads, cases.guards[shape.splitting]
    queries, new_kv, normed, finished, partial = (list[Span]() for _ in range(5))
    for unit in range(first, first + count):
        slot, kv_head = divmod(unit, heads.kv_heads)
        active = cases.in_slot(slot, guards.active)
        group = range(kv_head * heads.group, (kv_head + 1) * heads.group)
        queries += span(group.start, heads.group, (1 + heads.gated) * heads.head_dim, active)
        new_kv += _key_and_value(heads, kv_head, cases.in_slot(slot, guards.holds_newest))
        normed += span(0, shape.normed_width, 1, active)
        finished += span(group.start, heads.group, heads.head_dim, active & ~guards.merged)
        for split, rows in cases.splits_of(slot, heads.splits).items():
            partial += (own for head in group for own in _partial(cases, shape, head, split, rows))
    return _UnitSpans(*map(tuple, (queries, new_kv, normed, finished, partial)))


def _awaited_spans(cases: Cases, shape: _Shape, first: int, count: int) -> tuple[Spans, Spans]:
    spans = _unit_spans(cases, shape, first, count)
    return _by_memory(shape, spans.queries + spans.new_kv, spans.normed)


def _kv_access(cases: Cases, shape: _Shape, first: int, count: int) -> KvAccess:
    heads, guards, reads, appends = shape.heads, cases.guards[shape.splitting], list[Span](), list[Span]()
    for unit in range(first, first + count):
        slot, kv_head = divmod(unit, heads.kv_heads)
        for split, rows in cases.splits_of(slot, heads.splits).items():
            reads += span(split * heads.kv_heads + kv_head, 1, 1, rows & guards.active[split])
            appends += span(split * heads.kv_heads + kv_head, 1, 1, rows & guards.holds_newest[split])
    return KvAccess(tuple(reads), tuple(appends))


def _earlier_spans(cases: Cases, shape: _Shape, first: int, count: int) -> tuple[Spans, Spans]:
    """What these units may wait for in the earlier rows of a sequence, whose KV is not cached yet.

    They do so only for a query tile that they go on to post for, and those rows are live whenever it is.
    """
    kv_heads = {unit % shape.heads.kv_heads for unit in range(first, first + count)}
    new_kv = tuple(own for kv_head in kv_heads for own in _key_and_value(shape.heads, kv_head, cases.always))
    return _by_memory(shape, new_kv, span(0, shape.normed_width, 1, cases.always))


def _head_spans(cases: Cases, shape: _Shape, first: int, count: int) -> tuple[Spans, Spans]:
    """What MERGE waits for, and what it posts."""
    partial, finished = list[Span](), list[Span]()
    for item in range(first, first + count):
        row, head = divmod(item, shape.heads.heads)
        rows = cases.of_row(row)
        for split in range(shape.splitting.splits):
            partial += _partial(cases, shape, head, split, rows)
        finished += span(head, 1, shape.heads.head_dim, rows & cases.guards[shape.splitting].merged)
    return tuple(partial), tuple(finished)


def _key_and_value(heads: HeadShape, kv_head: int, cases: int) -> Spans:
    key = (1 + heads.gated) * heads.heads + kv_head
    value = () if heads.keys_as_values else span(key + heads.kv_heads, 1, heads.head_dim, cases)
    return span(key, 1, heads.head_dim, cases) + value


def _partial(cases: Cases, shape: _Shape, head: int, split: int, rows: int) -> Spans:
    guards, index = cases.guards[shape.splitting], head * shape.splitting.splits + split
    return span(index, 1, shape.record, rows & guards.active[split] & guards.merged)


def _by_memory(shape: _Shape, heads: Spans, normed: Spans) -> tuple[Spans, Spans]:
    """Those in the mail, and those in the inbox, where a norm over several ranks finds its heads."""
    return (heads, normed) if shape.has_ranks else (heads + normed, ())
