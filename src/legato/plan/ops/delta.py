"""DELTA runs Gated DeltaNet. A worker takes a whole head, so that its norm needs no hand-off."""

from legato.model.graph import RecurrentState
from legato.model.spec import DeltaNetSpec
from legato.plan.abi import BLOCK_ROWS, MAX_DEPTH
from legato.plan.builder import ProgramBuilder, turns
from legato.plan.check.cases import Cases
from legato.plan.check.effects import ACTIVATIONS, Action, Effects, Span, Spans, span
from legato.plan.check.table import Placed
from legato.plan.layout import round_up
from legato.plan.program import Program
from legato.plan.recurrent import LOG_POSITIONS, delta_constants, head_fields
from legato.plan.stage import Constants, Stage

_DIM = 128
_TAPS = 4


class Delta(Stage[DeltaNetSpec], plans=DeltaNetSpec):
    """Item sequence * value_heads + head belongs to turn `item % count`.

    That holds for a whole launch, so one worker writes and reads each head's state.
    """

    item = "turn"

    @property
    def _state(self) -> RecurrentState:
        assert isinstance(self.node.state, RecurrentState)
        return self.node.state

    def _workers(self, builder: ProgramBuilder, sequences: int) -> list[int]:
        """The last, since those are the ones that may have no rows of the residual."""
        return [*reversed(range(builder.machine.workers))][: sequences * self.node.op.value_heads]

    def early_bytes(self, builder: ProgramBuilder) -> dict[int, int]:
        """One sequence's matrices, read and written. A plain batch has some for every worker."""
        workers, heads = self._workers(builder, 1), self.node.op.value_heads
        if (builder.width > 1 and not builder.speculative) or heads >= builder.machine.workers:
            return {}
        return dict.fromkeys(workers, 2 * head_fields(self._state)["matrix"].nbytes)

    def plan(self, builder: ProgramBuilder) -> None:
        output = builder.gemv_input(self.node.name, "delta", self.node.op.value_width)
        task = builder.values[self.node.inputs[0]].read_by(builder.add(self))
        for worker, nbytes in self.early_bytes(builder).items():
            builder.load[worker] += nbytes
        builder.produce(output, task, turns(self._workers(builder, builder.width)))

    def operands(self) -> dict[str, int]:
        norm, conv, decay = (self.layout.offset(self.node.weights[r]) for r in ("out_norm", "conv", "decay"))
        return {"norm_weight": norm, "other_norm_weight": conv, "bias": decay, "state": self._state.index}

    def items(self, program: Program) -> None:
        return None

    def refusal(self) -> str | None:
        op = self.node.op
        if (op.key_dim, op.value_dim) != (_DIM, _DIM):
            return (
                f"the kernel supports DeltaNet heads of {_DIM} by {_DIM}, not {op.key_dim} by {op.value_dim}"
            )
        if op.conv_taps != _TAPS:
            return f"the kernel supports a DeltaNet convolution of {_TAPS} taps, not {op.conv_taps}"
        return None

    def constants(self) -> Constants:
        return {**delta_constants(self.node.op, self.layout.graph)}

    def work_bytes(self, width: int, staged_bytes: int, speculative: bool) -> int:
        """In float32: the log's keys, updates and scalars, and each row's query and gate."""
        return 2 * 4 * (LOG_POSITIONS * (_DIM + 1) + (min(width, MAX_DEPTH) if speculative else 1) * _DIM)

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, op, program = placed.task, self.node.op, effects.program
        items = range(task.first, program.width * op.value_heads, task.count)
        read, written = effects.once(_spans, op, items, False)
        waits = effects.wait(task, self.node.inputs[0], ACTIVATIONS, _pitch(op), read)
        posts = effects.post(task, self.node.name, effects.gemv_input, written)
        if program.speculative:
            # A launch's depth decides which rows a sequence has, and no proof relies on who takes which row.
            read, written = effects.once(_spans, op, items, True)
            waits = tuple(wait._replace(optional=read, is_nominal=True) for wait in waits)
            posts = tuple(post._replace(optional=written) for post in posts)
        return [Action(placed, waits, posts)]


def _pitch(op: DeltaNetSpec) -> int:
    return round_up(sum(op.projected.values()), BLOCK_ROWS)


def _spans(cases: Cases, op: DeltaNetSpec, items: range, in_any_row: bool) -> tuple[Spans, Spans]:
    """What these items read and write, if each sequence has one row, or else wherever its rows may be."""
    read, written = list[Span](), list[Span]()
    columns, heads = sum(op.projected.values()), op.value_heads
    for item in items:
        row, head = divmod(item, heads)
        rows = cases.always if in_any_row else cases.of_row(row)
        for first in (head // op.group, op.key_heads + head // op.group):
            read += span(first, 1, _DIM, rows)
        for first in (head, heads + head):
            read += span(2 * op.key_heads + first, 1, _DIM, rows)
            read += span(columns - 2 * heads + first, 1, 1, rows)
        read += span(columns, _pitch(op) - columns, 1, rows)
        written += span(head, 1, _DIM, rows)
    return tuple(dict.fromkeys(read)), tuple(dict.fromkeys(written))
