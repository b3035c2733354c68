"""ATTEND takes one KV head's queries against one split of the positions, and MERGE joins the splits."""

import math
from functools import cached_property
from typing import NamedTuple

from legato.model.spec import AttentionSpec
from legato.plan.abi import CONSUMER_WARPS, HEAD_DIMS, MAX_SPLITS, SPAN_POSITIONS
from legato.plan.builder import ProgramBuilder
from legato.plan.check.cases import Cases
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
from legato.plan.layout import padded
from legato.plan.program import Program
from legato.plan.stage import Constants, Stage

_MAX_QUERY_GROUP = 8
_UNITS = 128  # not the worker count, which must never change the order of a sum
_MMA_ROWS = 16
_HEAD_PADDING = 8  # elements after each head in shared memory, which keep heads in different banks


class _Shape(NamedTuple):
    """All that the effects depend on. Layers that agree on it share their spans."""

    heads: int
    kv_heads: int
    head_dim: int
    normed_width: int
    splits: int
    has_ranks: bool

    @property
    def record(self) -> int:
        """A split's outputs for one head, its maximum and its total."""
        return self.head_dim + 2

    @property
    def partials_pitch(self) -> int:
        return self.heads * self.splits * self.record


class _Attention(Stage[AttentionSpec]):
    may_idle = True

    @cached_property
    def _window(self) -> int:
        return min(self.node.op.window or 0, self.layout.graph.spec.max_positions)

    def _shape(self, splits: int, ranks: int) -> _Shape:
        op = self.node.op
        return _Shape(op.heads, op.kv_heads, op.head_dim, op.whole_normed_width, splits, ranks > 1)


class Attend(_Attention, plans=AttentionSpec):
    """An item is a unit: slot * kv_heads + KV head. See `Program.row_stride` for slots.

    One task for each unit means one writer of a KV entry. Without speculation it is the only reader.
    """

    item = "unit"

    def plan(self, builder: ProgramBuilder) -> None:
        op, name, qkv = self.node.op, self.node.name, builder.values[self.node.inputs[0]]
        builder.splits = splits = max(1, min(MAX_SPLITS, _UNITS // op.kv_heads))
        builder.query_tile_rows = self._query_tile_rows(builder.speculative)
        output = builder.gemv_input(name, "attend", padded(op.q_width))
        pitch = 2 * self._shape(splits, builder.ranks).partials_pitch  # each is a float32 and a tag
        partials = builder.tagged(f"{name} partials", "partials", pitch)._replace(tag=qkv.tag)
        task = qkv.read_by(builder.add(self))._replace(partials=partials.mailbox)
        # A short context uses the first units alone: give those to the workers with the least to read.
        # A unit keeps its worker from step to step, so only speculation makes KV cross SMs in a launch.
        units = builder.partition(splits * op.kv_heads, lightest_first=True)
        for worker, first, size in units if builder.width == 1 else ():
            first_split_units = max(0, min(size, op.kv_heads - first))
            builder.load[worker] += first_split_units * 4 * op.head_dim * SPAN_POSITIONS // 2
        heads = builder.partition(builder.width * op.heads) if splits > 1 else []
        # One signal covers both of a worker's tasks.
        merging = {part.worker for part in heads}
        builder.produce(output, task, [part for part in units if part.worker in merging], signals=False)
        builder.produce(output, task, [part for part in units if part.worker not in merging])
        if heads:
            builder.produce(
                output, partials.read_by(builder.add(Merge(self.node, self.layout, "MERGE"))), heads
            )

    def _query_tile_rows(self, speculative: bool) -> int:
        """Their queries fill an mma, and each has a warp to append its KV."""
        return max(1, min(CONSUMER_WARPS, _MMA_ROWS // self.node.op.group)) if speculative else 1

    def operands(self) -> dict[str, int]:
        assert self.node.state
        norm = self.layout.offset(self.node.weights.get("qk_norm"))
        rope = self.layout.graph.ropes.index(self.node.op.rope)
        return {"norm_weight": norm, "window": self._window, "state": self.node.state.index, "rope": rope}

    def items(self, program: Program) -> int:
        return program.splits * self.node.op.kv_heads

    def refusal(self) -> str | None:
        op = self.node.op
        if op.head_dim not in HEAD_DIMS:
            return f"the kernel supports a head_dim of 64 or 128, not {op.head_dim}"
        if op.group > _MAX_QUERY_GROUP:
            return (
                f"the kernel supports up to {_MAX_QUERY_GROUP} query heads for each KV head, not {op.group}"
            )
        return None

    def constants(self) -> Constants:
        op = self.node.op
        return {
            "HEADS": op.heads,
            "KV_HEADS": op.kv_heads,
            "QUERY_GROUP": op.group,
            "HEAD_DIM": op.head_dim,
            "HEAD_PADDING": _HEAD_PADDING,
            "SCORE_SCALE": op.scale * math.log2(math.e),
            "QK_NORM_WHOLE": op.whole_normed_width > 0,
            "CLIP": float(op.clip or 0),
            "ROPE_TABLES": len(self.layout.graph.ropes),
        }

    def work_bytes(self, width: int, staged_bytes: int, speculative: bool) -> int:
        """Each warp's float32 part of a group's output, and the staged queries, keys and values in bf16."""
        op = self.node.op
        staged_heads = self._query_tile_rows(speculative) * op.group + 2 * (width if speculative else 1)
        return (4 * CONSUMER_WARPS * op.group + 2 * staged_heads) * (op.head_dim + _HEAD_PADDING)

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, name, (qkv,), program = placed.task, self.node.name, self.node.inputs, effects.program
        shape = self._shape(program.splits, program.ranks)
        heads, normed, finished, partial = effects.once(
            _unit_spans, shape, task.first, task.count, task.window
        )
        posts = effects.post(task, name, effects.gemv_input, finished)
        if partial:
            place = effects.place(task.partials, task.source_tag, shape.partials_pitch, SUMS)
            posts += (Access(f"{name} partials", place, partial),)
        pitch = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        waits = effects.wait(task, qkv, ACTIVATIONS, pitch, heads)
        waits += effects.wait(task, f"{qkv} gathered", HEADS, pitch, normed)
        if program.speculative:
            earlier = effects.once(_earlier_spans, shape, task.first, task.count)
            waits = tuple(wait._replace(optional=spans) for wait, spans in zip(waits, earlier, strict=False))
        kv = effects.once(_kv_access, shape, task.first, task.count, task.window)
        return [Action(placed, waits, posts, kv=kv)]

    @classmethod
    def check(cls, program: Program, queues: list[list[Placed]]) -> None:
        if not 1 <= program.splits <= MAX_SPLITS:
            raise UnsafeProgramError(f"MERGE joins from 1 to {MAX_SPLITS} splits, not {program.splits}")
        if program.splits > 1 and Merge not in program.ops:
            raise UnsafeProgramError(f"nothing joins the {program.splits} splits of attention")
        rows, most = program.query_tile_rows, CONSUMER_WARPS if program.speculative else 1
        if not 1 <= rows <= most:
            raise UnsafeProgramError(f"a query tile has from 1 to {most} rows, not {rows}")
        if (queries := rows * max(node.op.group for node in program.graph.of(AttentionSpec))) > _MMA_ROWS:
            raise UnsafeProgramError(
                f"a query tile of {rows} needs {queries} rows of an mma, and has {_MMA_ROWS}"
            )


class Merge(_Attention):
    """An item is row * heads + query head."""

    item = "head"
    polls_64_bit_words = True

    def operands(self) -> dict[str, int]:
        return {"window": self._window}

    def items(self, program: Program) -> int:
        return program.width * self.node.op.heads

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, name = placed.task, self.node.name
        shape = self._shape(effects.program.splits, effects.program.ranks)
        partial, finished = effects.once(_head_spans, shape, task.first, task.count, task.window)
        waits = effects.wait(task, f"{name} partials", SUMS, shape.partials_pitch, partial)
        return [Action(placed, waits, effects.post(task, name, effects.gemv_input, finished))]


def _unit_spans(cases: Cases, shape: _Shape, first: int, count: int, window: int) -> tuple[Spans, ...]:
    """What these units await in the mail, and in the inbox; their finished and their partial outputs."""
    guards, group = cases.guards[window], shape.heads // shape.kv_heads
    heads, normed, finished, partial = (list[Span]() for _ in range(4))
    for unit in range(first, first + count):
        slot, kv_head = divmod(unit, shape.kv_heads)
        active = cases.in_slot(slot, guards.active)
        queries = range(kv_head * group, (kv_head + 1) * group)
        heads += span(queries.start, group, shape.head_dim, active)
        heads += _key_and_value(shape, kv_head, cases.in_slot(slot, guards.holds_newest))
        normed += span(0, shape.normed_width, 1, active)
        finished += span(queries.start, group, shape.head_dim, active & ~guards.merged)
        for split, rows in cases.splits_of(slot).items():
            partial += (own for head in queries for own in _partial(cases, shape, head, split, window, rows))
    return *_by_memory(shape, heads, normed), tuple(finished), tuple(partial)


def _kv_access(cases: Cases, shape: _Shape, first: int, count: int, window: int) -> KvAccess:
    guards, reads, appends = cases.guards[window], list[Span](), list[Span]()
    for unit in range(first, first + count):
        slot, kv_head = divmod(unit, shape.kv_heads)
        for split, rows in cases.splits_of(slot).items():
            reads += span(split * shape.kv_heads + kv_head, 1, 1, rows & guards.active[split])
            appends += span(split * shape.kv_heads + kv_head, 1, 1, rows & guards.holds_newest[split])
    return KvAccess(tuple(reads), tuple(appends))


def _earlier_spans(cases: Cases, shape: _Shape, first: int, count: int) -> tuple[Spans, Spans]:
    """What these units may wait for in the earlier rows of a sequence, whose KV is not cached yet.

    They do so only for a query tile that they go on to post for, and those rows are live whenever it is.
    """
    kv_heads = {unit % shape.kv_heads for unit in range(first, first + count)}
    heads = [own for kv_head in kv_heads for own in _key_and_value(shape, kv_head, cases.always)]
    return _by_memory(shape, heads, [*span(0, shape.normed_width, 1, cases.always)])


def _head_spans(cases: Cases, shape: _Shape, first: int, count: int, window: int) -> tuple[Spans, Spans]:
    """What MERGE waits for, and what it posts."""
    partial, finished = list[Span](), list[Span]()
    for item in range(first, first + count):
        row, head = divmod(item, shape.heads)
        rows = cases.of_row(row)
        for split in range(shape.splits):
            partial += _partial(cases, shape, head, split, window, rows)
        finished += span(head, 1, shape.head_dim, rows & cases.guards[window].merged)
    return tuple(partial), tuple(finished)


def _key_and_value(shape: _Shape, kv_head: int, cases: int) -> Spans:
    key = shape.heads + kv_head
    return span(key, 1, shape.head_dim, cases) + span(key + shape.kv_heads, 1, shape.head_dim, cases)


def _partial(cases: Cases, shape: _Shape, head: int, split: int, window: int, rows: int) -> Spans:
    guards = cases.guards[window]
    return span(head * shape.splits + split, 1, shape.record, rows & guards.active[split] & guards.merged)


def _by_memory(shape: _Shape, heads: list[Span], normed: list[Span]) -> tuple[Spans, Spans]:
    """Those in the mail, and those in the inbox, where a norm over several ranks finds its heads."""
    return (tuple(heads), tuple(normed)) if shape.has_ranks else ((*heads, *normed), ())
