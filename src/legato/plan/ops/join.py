"""JOIN puts values side by side for a draft's GEMV, and RESTART starts the stream from one of them."""

from collections.abc import Collection

from legato.model import graph
from legato.plan.abi import BLOCK_ROWS
from legato.plan.builder import Part, ProgramBuilder
from legato.plan.check.cases import Cases
from legato.plan.check.effects import Action, Effects, Spans, span
from legato.plan.check.table import Placed
from legato.plan.layout import WeightLayout
from legato.plan.ops.residual import residual_blocks, residual_posts, write_residual
from legato.plan.program import Program
from legato.plan.stage import Stage

_NORM_FIELDS = ("norm_weight", "other_norm_weight")


class Join(Stage[graph.Join], plans=graph.Join):
    """Each input has a stage. A task takes one row of it whole, so that its norms need no hand-off."""

    item = "row"

    def __init__(self, node: graph.Node[graph.Join], layout: WeightLayout, part: int = 0) -> None:
        super().__init__(node, layout, f"{node.label}_{part}")
        self._part, self._hidden = part, layout.graph.spec.hidden

    @property
    def reads_late(self) -> Collection[str]:
        nodes = self.layout.graph.all_nodes
        return [name for name in self.node.inputs if nodes[name].section != self.node.section]

    def plan(self, builder: ProgramBuilder) -> None:
        """The last workers take the tasks, since those may have no rows of the residual."""
        node, workers = self.node, builder.machine.workers
        output = builder.gemv_input(node.name, node.label.lower(), node.width)
        for part, name in enumerate(node.inputs):
            task = builder.values[name].read_by(builder.add(Join(node, self.layout, part)))
            places = range(part * builder.width, (part + 1) * builder.width)
            builder.produce(output, task, [Part(~at % workers, row, 1) for row, at in enumerate(places)])

    def operands(self) -> dict[str, int]:
        norms = (self.layout.offset(self.node.weights[role]) for role in self.node.op.norms[self._part])
        return dict(zip(_NORM_FIELDS, norms, strict=False)) | {"state": self._part * self._hidden}

    def items(self, program: Program) -> int:
        return program.width

    def refusal(self) -> str | None:
        if max(map(len, self.node.op.norms)) > len(_NORM_FIELDS):
            return f"the kernel gives an input of a draft up to {len(_NORM_FIELDS)} norms"
        return None

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, hidden = placed.task, self._hidden
        read, written = (effects.once(_row_spans, task.first, at, hidden) for at in (0, self._part))
        source = self.node.inputs[self._part]
        waits = self.input_waits(source, effects.wait(task, source, effects.gemv_input, hidden, read))
        posts = effects.post(task, self.node.name, effects.gemv_input, written)
        return [Action(placed, waits, posts, barrier=True)]


class Restart(Stage[graph.Restart], plans=graph.Restart):
    """A stream that only the next addition takes is not sent."""

    def plan(self, builder: ProgramBuilder) -> None:
        write_residual(builder, self, builder.values[self.node.inputs[0]].read_by(builder.add(self)))

    def operands(self) -> dict[str, int]:
        joined = self.layout.graph.all_nodes[self.node.inputs[0]]
        return {"columns": joined.width, "state": self.node.op.part * self.node.width}

    def items(self, program: Program) -> int:
        return residual_blocks(self.node)

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task = placed.task
        own = effects.always(task.state // BLOCK_ROWS + task.first, task.count, BLOCK_ROWS)
        waits = effects.wait(task, self.node.inputs[0], effects.gemv_input, task.columns, own)
        rows = effects.always(task.first, task.count, BLOCK_ROWS)
        return [Action(placed, waits, residual_posts(placed, effects, rows), barrier=True)]


def _row_spans(cases: Cases, row: int, part: int, width: int) -> Spans:
    return span(part, 1, width, cases.of_row(row))
