"""The residual: how an op writes it, the all-reduce that follows with several ranks, and its start."""

from collections.abc import Collection
from typing import Any

from legato.model import graph
from legato.plan.abi import BLOCK_ROWS, Task
from legato.plan.builder import ProgramBuilder
from legato.plan.check.effects import ACTIVATIONS, COUNTED, TERMS, Access, Action, Effects, Spans
from legato.plan.check.table import Placed
from legato.plan.layout import padded, round_up
from legato.plan.program import Program
from legato.plan.stage import Constants, Stage


def residual_blocks(node: graph.Node[Any]) -> int:
    return padded(node.width) // BLOCK_ROWS


def branch_operands(stage: Stage[Any]) -> dict[str, int]:
    """`state` is 0 for the residual, and from 1 on names a branch that the worker keeps."""
    node, readers = stage.node, stage.layout.graph.readers
    if node.kept:
        return {"state": 1 + readers[node.name].inputs.index(node.name)}
    return {"state": int(node.is_branch and node.name not in readers)}


def write_residual(builder: ProgramBuilder, stage: Stage[Any], task: Task) -> None:
    """With several ranks, `task` posts its terms to them all, and an all-reduce on the same SM adds them.

    Of a kept branch only the squares leave the worker. Of a shared expert nothing does: the routed experts
    add it to their own terms. Nor does anything of a branch that is to be convolved.
    """
    node, pitch, role = stage.node, padded(stage.node.width), stage.label.lower()
    parts = builder.stream_parts(node.width)
    if _stays(stage):
        builder.assign(task, parts)
        return
    if node.kept:
        value = builder.tagged(f"{node.name} squares", f"{role} squares", residual_blocks(node))
    else:
        # Two mailboxes take turns, and a rank posts to one only after it has heard everyone in the other.
        role = str(builder.residual_writes % 2)
        builder.residual_writes += 1
        value = builder.gemv_input(node.name, f"residual {role}", pitch)
    if builder.ranks > 1 and node.is_summed:
        terms, tag = builder.exchange(f"terms {role}", 2 * pitch), builder.next_tag(f"terms {role}")
        builder.assign(task._replace(exchange=terms, target_tag=tag, pitch=pitch), parts)
        task = builder.add(AllReduce(node, stage.layout, node.sum_label))._replace(
            source_tag=tag, exchange=terms
        )
    builder.produce(value, task, parts)


def _stays(stage: Stage[Any]) -> bool:
    reader = stage.layout.graph.readers.get(stage.node.name)
    return reader is None or (stage.node.kept and isinstance(reader.op, graph.RowConv))


def residual_posts(placed: Placed, effects: Effects, rows: Spans) -> tuple[Access, ...]:
    node = placed.stage.node
    if _stays(placed.stage):
        return ()
    if effects.program.ranks > 1 and node.is_summed:
        return effects.post(placed.task, f"{node.name} terms", TERMS, rows)
    return _summed_posts(placed, effects, rows)


def _summed_posts(placed: Placed, effects: Effects, rows: Spans) -> tuple[Access, ...]:
    task, node = placed.task, placed.stage.node
    if node.kept:
        blocks = effects.always(task.first, task.count, 1)
        return effects.post(task, f"{node.name} squares", ACTIVATIONS, blocks)
    return effects.post(task, node.name, effects.gemv_input, rows)


class AllReduce(Stage[Any]):
    polls_64_bit_words = True

    def operands(self) -> dict[str, int]:
        return {"epilogue": self.node.epilogue} | branch_operands(self)

    def items(self, program: Program) -> int:
        return residual_blocks(self.node)

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        """Each warp hears its own batch rows, so none speaks for another."""
        task, name = placed.task, self.node.name
        rows = effects.always(task.first, task.count, BLOCK_ROWS)
        waits = effects.wait(task, f"{name} terms", TERMS, padded(self.node.width), rows)
        return [Action(placed, waits, _summed_posts(placed, effects, rows))]


class Embed(Stage[graph.Embed], plans=graph.Embed):
    """A draft's may only send the rows, and leave the stream alone. Any input multiplies them."""

    @property
    def reads_late(self) -> Collection[str]:
        return self.node.inputs

    @property
    def _input_pitch(self) -> int:
        widths = (self.layout.graph.all_nodes[name].width for name in self.node.inputs)
        return round_up(sum(widths), BLOCK_ROWS)

    def plan(self, builder: ProgramBuilder) -> None:
        if self.node.is_branch:
            write_residual(builder, self, builder.add(self))
        else:
            value = builder.gemv_input(self.node.name, "embed", padded(self.node.width))
            task = builder.add(self)
            for name in self.node.inputs:
                task = builder.values[name].read_by(task)
            builder.produce(value, task, builder.partition(residual_blocks(self.node)))

    def operands(self) -> dict[str, int]:
        table = self.layout.matrices[self.node.weights["matrix"].name]
        operands = {"epilogue": self.node.epilogue, "weights": table.index, "columns": table.columns}
        return operands | {"state": self._input_pitch}

    def constants(self) -> Constants:
        return {} if self.node.is_branch else {"STORED_EMBEDDING_SCALE": float(self.node.op.scale)}

    def items(self, program: Program) -> int:
        return residual_blocks(self.node)

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, pitch = placed.task, self._input_pitch
        posts = residual_posts(placed, effects, effects.always(task.first, task.count, BLOCK_ROWS))
        if not pitch:
            return [Action(placed, posts=posts)]
        waits = effects.wait(task, self.node.inputs[0], COUNTED, pitch, effects.always(0, pitch, 1))
        return [Action(placed, waits, posts, barrier=True)]
