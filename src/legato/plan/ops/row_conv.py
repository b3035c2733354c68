"""ROW_CONV convolves a draft's block along its rows. A worker takes the columns that it has of the stream."""

from legato.model import graph
from legato.plan.abi import BLOCK_ROWS
from legato.plan.builder import ProgramBuilder
from legato.plan.check.cases import Cases
from legato.plan.check.effects import ACTIVATIONS, COUNTED, Access, Action, Effects, Span, Spans
from legato.plan.check.table import Placed
from legato.plan.layout import round_up
from legato.plan.ops.residual import residual_blocks, residual_posts, write_residual
from legato.plan.program import Program
from legato.plan.stage import Constants, Stage

_MOST_TAPS = 8  # a lane polls the factors of all at once


class RowConv(Stage[graph.RowConv], plans=graph.RowConv):
    """Before a block it sends the normed stream, convolved. After it, it adds the kept branch, convolved."""

    keeps_rows = True

    @property
    def _factors(self) -> int:
        """In a row: of each side, tap and group."""
        return 2 * self.node.op.taps * self.node.width // self.node.op.group

    def plan(self, builder: ProgramBuilder) -> None:
        node, factors = self.node, builder.values[self.node.inputs[1]]
        task = builder.add(self)._replace(other_source=factors.mailbox, other_tag=factors.tag)
        if node.op.side:
            write_residual(builder, self, task)
            return
        output = builder.gemv_input(node.name, self.label.lower(), node.width)
        builder.produce(output, builder.values[node.inputs[0]].read_by(task), builder.residual_parts)

    def operands(self) -> dict[str, int]:
        norm, taps = (self.layout.offset(self.node.weights.get(role)) for role in ("norm", "taps"))
        return {"epilogue": self.node.epilogue, "norm_weight": norm, "bias": taps}

    def items(self, program: Program) -> int:
        return residual_blocks(self.node)

    def refusal(self) -> str | None:
        op = self.node.op
        if op.taps > _MOST_TAPS or op.group % 2:
            return f"the kernel convolves up to {_MOST_TAPS} rows in groups of an even size, not {op}"
        if self._factors != round_up(self._factors, BLOCK_ROWS):
            return f"the kernel's convolutions have a multiple of {BLOCK_ROWS} factors, not {self._factors}"
        return None

    def constants(self) -> Constants:
        return {"CONV_TAPS": self.node.op.taps, "CONV_GROUP": self.node.op.group}

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        """Each warp hears its own batch rows' factors, so none speaks for another."""
        task, node, (stream, factors) = placed.task, self.node, self.node.inputs
        rows = effects.always(task.first, task.count, BLOCK_ROWS)
        own = effects.once(_factor_spans, node.op, node.width, task.first, task.count)
        place = effects.place(task.other_source, task.other_tag, self._factors, ACTIVATIONS)
        if node.op.side:  # the first side has waited for them, so no proof need rely on this wait
            late = Access(factors, place, (), optional=own)
            return [Action(placed, (late,), residual_posts(placed, effects, rows), barrier=True)]
        waits = effects.wait(task, stream, COUNTED, node.width, effects.always(0, node.width, 1))
        posts = effects.post(task, node.name, COUNTED, rows)
        return [Action(placed, (*waits, Access(factors, place, own)), posts)]


def _factor_spans(cases: Cases, op: graph.RowConv, width: int, first: int, count: int) -> Spans:
    """Those of these blocks' groups, for both sides."""
    start, stop = first * BLOCK_ROWS // op.group, -(-(first + count) * BLOCK_ROWS // op.group)
    places = range(0, 2 * op.taps * width // op.group, width // op.group)
    return tuple(Span(place + start, place + stop, cases.always) for place in places)
