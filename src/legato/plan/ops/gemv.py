"""GEMV: some row blocks of a matrix times each row's input, with any norm before and an epilogue after."""

from typing import Any, assert_never

from legato.model.graph import Embed, Epilogue, Join, LayerInputs, Linear, Node
from legato.model.spec import ExpertsSpec
from legato.plan.abi import (
    BLOCK_ROWS,
    CONSUMER_WARPS,
    NARROW_ROWS,
    NORM_TAIL,
    SUMS_PADDING,
    Task,
    group_blocks,
    is_wide,
)
from legato.plan.builder import Part, ProgramBuilder, turns
from legato.plan.check.cases import Cases
from legato.plan.check.effects import ACTIVATIONS, HEADS, SUMS, Access, Action, Effects, Span, Spans
from legato.plan.check.table import Placed
from legato.plan.layout import WeightLayout, expert_pitch, padded
from legato.plan.ops.norm import SQUARES, normed_name, plan_norm
from legato.plan.ops.residual import branch_operands, residual_posts, write_residual
from legato.plan.ops.route import expert_blocks, expert_workers, nominal_part
from legato.plan.ops.sample import MAX_VOCAB, plan_listen, plan_sampling
from legato.plan.program import Program
from legato.plan.stage import Constants, Stage

_GATED_BLOCK = BLOCK_ROWS // 2  # the outputs of a block of gates and ups


class Gemv(Stage[Linear], plans=Linear):
    """To a GEMV the selected experts are one matrix: gates and ups stacked, or downs side by side."""

    def __init__(self, node: Node[Linear], layout: WeightLayout) -> None:
        super().__init__(node, layout)
        self._matrix = layout.matrices[node.weights["matrix"].name]
        self.item = "turn" if node.epilogue is Epilogue.EXPERT_GATED else "block"

    @property
    def _experts(self) -> ExpertsSpec:
        assert self.node.op.experts
        return self.node.op.experts

    @property
    def _input_pitch(self) -> int:
        if self.node.epilogue is Epilogue.EXPERT_RESIDUAL:
            return self._experts.top_k * expert_pitch(self._experts)
        return self._matrix.columns

    @property
    def _is_counted(self) -> bool:
        """Whether what it stores goes under a counter, for one of the draft's ops that take no tags."""
        reader = self.layout.graph.readers.get(self.node.name)
        return reader is not None and isinstance(reader.op, Join | Embed)

    @property
    def _tail_place(self) -> tuple[Node[Any], int]:
        """The node whose output it ends, and where in that it starts."""
        whole = self.layout.graph.readers[self.node.name]
        return whole, self.layout.matrices[whole.weights["matrix"].name].rows

    def _follows_norm(self, width: int) -> bool:
        """Whether NORM reads its input for it."""
        return is_wide(width) and "norm" in self.node.weights

    def plan(self, builder: ProgramBuilder) -> None:
        name, role, source = self.node.name, self.label.lower(), builder.values[self.node.inputs[0]]
        if self.node is self.layout.graph.head:
            plan_listen(builder, self)
        if self._follows_norm(builder.width):
            source = plan_norm(builder, self)
        task = source.read_by(builder.add(self))
        match self.node.epilogue:
            case Epilogue.STORE if self.node.op.is_tail:
                whole, start = self._tail_place
                value = builder.tagged(whole.name, whole.label.lower(), start + self._matrix.rows)
                builder.produce(value._replace(mailbox=value.mailbox + start), task, self._partition(builder))
                builder.values[whole.name] = value
            case Epilogue.STORE if self._is_counted:
                value = builder.counted(name, role, self._matrix.rows)
                builder.produce(value, task, self._partition(builder))
            case Epilogue.STORE:
                value = builder.values.get(name) or builder.tagged(name, role, self._matrix.rows)
                if self.node.op.gathered:
                    value = value._replace(exchange=builder.exchange(role, value.pitch))
                builder.produce(value, task, self._partition(builder))
            case Epilogue.FLOAT32:
                builder.produce(
                    builder.tagged(name, role, self._matrix.rows, 2), task, self._partition(builder)
                )
            case Epilogue.GATED:
                value = builder.gemv_input(name, role, padded(self.node.width))
                builder.produce(value, task, self._partition(builder))
            case Epilogue.INPUT_GATED:
                factors = builder.values[self.node.inputs[1]]
                task = task._replace(other_source=factors.mailbox, other_tag=factors.tag)
                builder.produce(
                    builder.gemv_input(name, role, self._matrix.rows), task, self._partition(builder)
                )
            case Epilogue.EXPERT_GATED:
                value = builder.gemv_input(name, role, self._experts.top_k * expert_pitch(self._experts))
                builder.produce(value, task, turns(expert_workers(builder, self._experts)))
            case Epilogue.START | Epilogue.RESIDUAL | Epilogue.EXPERT_RESIDUAL:
                self._count_load(builder, builder.stream_parts(self.node.width))
                write_residual(builder, self, task)
            case Epilogue.LOGITS:
                blocks = self._matrix.blocks  # a draft's head has the model's parts, if it has its tokens
                parts = builder.state_parts.setdefault((Epilogue.LOGITS, blocks), builder.partition(blocks))
                plan_sampling(builder, self, task, parts)
            case unknown:
                assert_never(unknown)

    def _partition(self, builder: ProgramBuilder) -> list[Part]:
        parts = builder.partition_ahead(self._matrix.blocks, 2 * BLOCK_ROWS * self._matrix.columns)
        self._count_load(builder, parts)
        return parts

    def _count_load(self, builder: ProgramBuilder, parts: list[Part]) -> None:
        for worker, _, size in parts:
            builder.load[worker] += 2 * size * BLOCK_ROWS * self._matrix.columns

    def operands(self) -> dict[str, int]:
        norm, bias = (self.layout.offset(self.node.weights.get(role)) for role in ("norm", "bias"))
        matrix, epilogue = self._matrix, self.node.epilogue
        return {
            "epilogue": epilogue,
            "weights": matrix.index,
            "columns": matrix.columns,
            "norm_weight": norm,
            "bias": bias,
        } | ({"state": self.node.layer} if epilogue is Epilogue.INPUT_GATED else branch_operands(self))

    def items(self, program: Program) -> int | None:
        return None if self.item == "turn" else self._matrix.blocks

    @property
    def may_go_unawaited(self) -> bool:
        """Other ranks may hold all the experts that were selected.

        And no task waits for all of the per-layer inputs' projection until the last layer.
        """
        if (reader := self.layout.graph.readers.get(self.node.name)) and isinstance(reader.op, LayerInputs):
            return True
        return self.node.op.experts is not None and self._experts.holders > 1

    def refusal(self) -> str | None:
        if self.node.epilogue is Epilogue.LOGITS and (vocab := self.layout.graph.spec.vocab) > MAX_VOCAB:
            return f"the kernel supports a vocabulary of up to {MAX_VOCAB}, not {vocab}"
        return None

    def constants(self) -> Constants:
        if self.node.epilogue is Epilogue.FLOAT32:
            return {"ROUTER_SCALE": self.node.op.scale}
        is_drafts_own = self.node.section is not None and not self.node.op.experts
        name = "DRAFT_ACTIVATION" if is_drafts_own else "ACTIVATION"
        return {name: self.node.op.activation} if self.node.op.activation else {}

    def staged_columns(self, width: int) -> int:
        """Wide inputs go straight to registers, and only the norm's weight is staged."""
        return self._input_pitch if width == 1 or "norm" in self.node.weights else 0

    def work_bytes(self, width: int, staged_bytes: int, speculative: bool) -> int:
        """GemvWork, which every build compiles, or a wide one's WideWork."""
        outputs, rows = group_blocks(width) * BLOCK_ROWS, 2 if width == 1 else min(width, NARROW_ROWS)
        narrow = CONSUMER_WARPS * (staged_bytes + rows * (outputs + SUMS_PADDING + 1) * 4)
        return max(narrow, is_wide(width) * width * (CONSUMER_WARPS * (4 * outputs + 1) + 4))

    def effects(self, placed: Placed, effects: Effects) -> list[Action]:
        task, epilogue = placed.task, self.node.epilogue
        awaited = effects.always(0, task.columns, 1)
        posted = effects.always(
            task.first, task.count, _GATED_BLOCK if epilogue is Epilogue.GATED else BLOCK_ROWS
        )
        if epilogue is Epilogue.EXPERT_GATED:
            posted = effects.once(_slot_spans, self._experts, nominal_part(task, self._experts))
        elif epilogue is Epilogue.EXPERT_RESIDUAL:
            awaited = self._all_slots(effects)
        posts = self._posts(placed, effects, posted)
        source, pitch = self.node.inputs[0], self._input_pitch
        if self._follows_norm(effects.program.width):
            awaited = effects.always(0, task.columns + SQUARES, 1)
            waits = effects.wait(task, normed_name(self), effects.gemv_input, pitch + NORM_TAIL, awaited)
        else:
            waits = self.input_waits(source, effects.wait(task, source, effects.gemv_input, pitch, awaited))
        if epilogue is Epilogue.INPUT_GATED:  # after its barrier it hears more, and only a part of that
            return [Action(placed, waits + self._factor_waits(task, effects), posts)]
        if (experts := effects.program.spec.experts) and experts.holders > 1:
            # In that build, a GEMV with nothing to multiply skips its wait and its barrier.
            if not posted:
                return [Action(placed, posts=posts)]
            if epilogue is Epilogue.EXPERT_GATED and self._follows_norm(effects.program.width):
                return [Action(placed, waits, posts)]  # it awaits NORM's counter all the same
            if epilogue is Epilogue.EXPERT_GATED:
                return [Action(placed, (waits[0]._replace(spans=(), optional=awaited),), posts)]
            if epilogue is Epilogue.EXPERT_RESIDUAL:
                return [Action(placed, (waits[0]._replace(vanishes=True),), posts)]
        # With no blocks it still polls, and may reach no barrier.
        return [Action(placed, waits, posts, barrier=bool(posted))]

    def _factor_waits(self, task: Task, effects: Effects) -> tuple[Access, ...]:
        factors = self.layout.graph.nodes[self.node.inputs[1]]
        own = effects.always(self.node.layer * self._matrix.blocks + task.first, task.count, BLOCK_ROWS)
        source = task._replace(source=task.other_source, source_tag=task.other_tag)
        return effects.wait(source, factors.name, ACTIVATIONS, factors.width, own)

    def _all_slots(self, effects: Effects) -> Spans:
        return effects.once(
            _slot_spans, self._experts, range(self._experts.top_k * expert_blocks(self._experts))
        )

    def _posts(self, placed: Placed, effects: Effects, outputs: Spans) -> tuple[Access, ...]:
        task, name = placed.task, self.node.name
        match self.node.epilogue:
            case Epilogue.STORE if self.node.op.is_tail:
                whole, start = self._tail_place
                outputs = effects.always(start // BLOCK_ROWS + task.first, task.count, BLOCK_ROWS)
                return effects.post(
                    task._replace(target=task.target - start), whole.name, ACTIVATIONS, outputs
                )
            case Epilogue.STORE if self._is_counted:
                return effects.post(task, name, effects.gemv_input, outputs)
            case Epilogue.STORE:
                return effects.post(task, name, ACTIVATIONS, outputs) + self._gathered_posts(task, effects)
            case Epilogue.FLOAT32:
                return effects.post(task, name, SUMS, outputs)
            case Epilogue.GATED | Epilogue.INPUT_GATED:
                return effects.post(task, name, effects.gemv_input, outputs)
            case Epilogue.EXPERT_GATED:
                # Other routings move the bounds between the parts, and no proof relies on where those lie.
                posts = effects.post(task, name, effects.gemv_input, outputs)
                return tuple(post._replace(optional=self._all_slots(effects)) for post in posts)
            case Epilogue.START | Epilogue.RESIDUAL | Epilogue.EXPERT_RESIDUAL:
                return residual_posts(placed, effects, outputs)
            case Epilogue.LOGITS:
                return ()
        assert_never(self.node.epilogue)

    def _gathered_posts(self, task: Task, effects: Effects) -> tuple[Access, ...]:
        if effects.program.ranks == 1 or not self.node.op.gathered:
            return ()
        start = task.first * BLOCK_ROWS
        count = max(0, min(task.count * BLOCK_ROWS, self.node.op.gathered - start))
        return effects.post(task, f"{self.node.name} gathered", HEADS, effects.always(start, count, 1))


def _slot_spans(cases: Cases, experts: ExpertsSpec, blocks: range) -> Spans:
    """Where these blocks of a row's selected experts have their activations."""
    each, pitch, spans = expert_blocks(experts), expert_pitch(experts), []
    for slot in range(blocks.start // each, (blocks.stop - 1) // each + 1):
        first, stop = max(blocks.start - slot * each, 0), min(blocks.stop - slot * each, each)
        spans.append(
            Span(slot * pitch + first * _GATED_BLOCK, slot * pitch + stop * _GATED_BLOCK, cases.always)
        )
    return tuple(spans)
