"""The residual: how an op writes it, the all-reduce that follows with several ranks, and its start."""

from typing import Any

from legato.model import graph
from legato.plan.abi import BLOCK_ROWS, Task
from legato.plan.builder import ProgramBuilder
from legato.plan.check.effects import TERMS, Access, Action, Effects, Spans
from legato.plan.check.table import Placed
from legato.plan.layout import padded
from legato.plan.program import Program
from legato.plan.stage import Stage


def write_residual(builder: ProgramBuilder, stage: Stage[Any], task: Task) -> None:
    """With several ranks, `task` posts its terms to them all, and an all-reduce on the same SM adds them."""
    # Two mailboxes take turns, and a rank posts to one only after it has heard everyone in the other.
    node, turn = stage.node, builder.residual_writes % 2
    builder.residual_writes += 1
    residual = builder.gemv_input(node.name, f"residual {turn}", padded(node.width))
    if builder.ranks > 1:
        terms, tag = builder.exchange(f"terms {turn}", 2 * residual.pitch), builder.next_tag(f"terms {turn}")
        builder.assign(
            task._replace(exchange=terms, target_tag=tag, pitch=residual.pitch), builder.residual_parts
        )
        task = builder.add(AllReduce(node, stage.layout, node.sum_label))._replace(
            source_tag=tag, exchange=terms
        )
    builder.produce(residual, task, builder.residual_parts)


def residual_posts(placed: Placed, effects: Effects, rows: Spans) -> tuple[Access, ...]:
    name = placed.stage.node.name
    if effects.program.ranks > 1:
        return effects.post(placed.task, f"{name} terms", TERMS, rows)
    return effects.post(placed.task, name, effects.gemv_input, rows)


class AllReduce(Stage[Any]):
    polls_64_bit_words = True

    def operands(self) -> dict[str, int]:
        return {"epilogue": self.node.epilogue}

    def items(self, program: Program) -> int:
        return padded(self.node.width) // BLOCK_ROWS

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        """Each warp hears its own batch rows, so none speaks for another."""
        task, name = placed.task, self.node.name
        rows = effects.always(task.first, task.count, BLOCK_ROWS)
        waits = effects.wait(task, f"{name} terms", TERMS, task.pitch, rows)
        return [Action(placed, waits, effects.post(task, name, effects.gemv_input, rows))]


class Embed(Stage[graph.Embed], plans=graph.Embed):
    def plan(self, builder: ProgramBuilder) -> None:
        write_residual(builder, self, builder.add(self))

    def operands(self) -> dict[str, int]:
        table = self.layout.matrices[self.node.weights["matrix"].name]
        return {"epilogue": self.node.epilogue, "weights": table.index, "columns": table.columns}

    def items(self, program: Program) -> int:
        return padded(self.node.width) // BLOCK_ROWS

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        rows = effects.always(placed.task.first, placed.task.count, BLOCK_ROWS)
        return [Action(placed, posts=residual_posts(placed, effects, rows))]
