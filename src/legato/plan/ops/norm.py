"""NORM applies a norm's gains and sums its squares before a wide GEMV, whose loop has no room for that."""

from legato.model.graph import Linear
from legato.plan.abi import CONSUMER_WARPS, NORM_TAIL
from legato.plan.builder import ProgramBuilder, Value
from legato.plan.check.cases import Cases
from legato.plan.check.effects import COUNTED, Action, Effects, Spans, span
from legato.plan.check.table import Placed
from legato.plan.program import Program
from legato.plan.stage import Stage

SQUARES = 2 * CONSUMER_WARPS  # the elements after a row's columns that hold each warp's float32 sum


def normed_name(gemv: Stage[Linear]) -> str:
    return f"{gemv.node.name} normed"


def plan_norm(builder: ProgramBuilder, gemv: Stage[Linear]) -> Value:
    """Returns what the GEMV reads in place of its input."""
    stage, name = Norm(gemv.node, gemv.layout, f"{gemv.label}_NORM"), normed_name(gemv)
    task = builder.values[gemv.node.inputs[0]].read_by(builder.add(stage))
    role = name if gemv.may_go_unawaited else stage.label.lower()
    builder.produce(
        builder.counted(name, role, task.columns + NORM_TAIL), task, builder.partition(builder.width)
    )
    return builder.values[name]


class Norm(Stage[Linear]):
    item = "row"

    @property
    def keeps_rows(self) -> bool:
        return False

    def operands(self) -> dict[str, int]:
        matrix = self.layout.matrices[self.node.weights["matrix"].name]
        return {"columns": matrix.columns, "norm_weight": self.layout.offset(self.node.weights["norm"])}

    def items(self, program: Program) -> int:
        return program.width

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task = placed.task
        read, written = (
            effects.once(_spans, task.first, task.count, task.columns + more) for more in (0, SQUARES)
        )
        source = self.node.inputs[0]
        waits = self.input_waits(source, effects.wait(task, source, COUNTED, task.columns, read))
        return [Action(placed, waits, effects.post(task, normed_name(self), COUNTED, written), barrier=True)]


def _spans(cases: Cases, first: int, count: int, elements: int) -> Spans:
    return span(0, elements, 1, sum(map(cases.of_row, range(first, first + count))))
