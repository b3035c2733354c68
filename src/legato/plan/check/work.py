"""The tasks do the model's work: each piece once, with the right weights, where its state is kept."""

from collections import defaultdict
from typing import NamedTuple

from legato.checkpoint.spec import ExpertsSpec
from legato.plan.abi import BLOCK_ROWS, NONE, SUM_AFTER, SUMS, Op
from legato.plan.check.routing import check_routing
from legato.plan.check.table import Placed, UnsafeProgramError
from legato.plan.layout import padded
from legato.plan.program import Program

RESIDUAL_OPS = frozenset(SUM_AFTER) | SUMS


class _Operands(NamedTuple):
    """The fields that all tasks of a stage share."""

    weights: int = NONE
    columns: int = 0
    gain: int = NONE
    bias: int = NONE
    window: int = 0


class _Stage(NamedTuple):
    items: int | None  # that its tasks divide among themselves; None if they have turns instead
    item: str
    operands: _Operands = _Operands()


def check_work(program: Program, queues: list[list[Placed]]) -> None:
    stages = _stages(program)
    tasks: dict[tuple[Op, int], list[Placed]] = defaultdict(list)
    for queue in queues:
        for placed in queue:
            tasks[placed.task.op, placed.task.layer].append(placed)
    for key, members in tasks.items():
        if key not in stages:
            raise UnsafeProgramError(f"{members[0]} is no part of this model")
    for (op, layer), stage in stages.items():
        _check_operands(stage, tasks[op, layer])
        if stage.items is None:
            _check_turns(f"{op.name} of layer {layer}", tasks[op, layer])
        else:
            _check_shares(f"{op.name} of layer {layer}", stage.items, stage.item, tasks[op, layer])
    _check_residual_rows(queues)
    _check_step_ends(queues)
    if experts := program.spec.experts:
        for queue in queues:
            check_routing(queue, experts)


def _stages(program: Program) -> dict[tuple[Op, int], _Stage]:
    spec, layout, last = program.spec, program.layout, len(program.spec.layers)

    def vector(name: str) -> int:
        return layout.vectors[name].offset if name in layout.vectors else NONE

    def projection(name: str, gain: str = "") -> _Stage:
        matrix = layout.matrices[name]
        operands = _Operands(matrix.index, matrix.columns, vector(gain), vector(f"{name}_bias"))
        return _Stage(matrix.blocks, "block", operands)

    stages = {(Op.EMBED, 0): projection("embedding")._replace(items=padded(spec.hidden) // BLOCK_ROWS)}
    for index, layer in enumerate(spec.layers):
        at, mixer = f"layers.{index}.", layer.mixer
        attention = _Operands(gain=vector(at + "qk_norm"), window=min(mixer.window or 0, spec.max_positions))
        stages[Op.QKV, index] = projection(at + "qkv", at + "mixer_norm")
        # One task for each unit means one writer of a KV entry. Without speculation it is the only reader.
        stages[Op.ATTEND, index] = _Stage(program.splits * mixer.kv_heads, "unit", attention)
        if program.splits > 1:
            stages[Op.MERGE, index] = _Stage(
                program.width * mixer.heads, "head", attention._replace(gain=NONE)
            )
        stages[Op.OUT, index] = projection(at + "out")
        if isinstance(layer.mlp, ExpertsSpec):
            stages[Op.ROUTER, index] = projection(at + "router", at + "mlp_norm")
            stages[Op.ROUTE, index] = _Stage(None, "turn")
            gate_up = projection(at + "expert_gate_up", at + "mlp_norm")
            stages[Op.EXPERT_GATE_UP, index] = _Stage(None, "turn", gate_up.operands)
            stages[Op.EXPERT_DOWN, index] = projection(at + "expert_down")
        else:
            stages[Op.GATE_UP, index] = projection(at + "gate_up", at + "mlp_norm")
            stages[Op.DOWN, index] = projection(at + "down")
    if program.ranks > 1:
        terms = ((op, layer, stage) for (op, layer), stage in stages.items() if op in SUM_AFTER)
        stages |= {(SUM_AFTER[op], layer): _Stage(stage.items, "block") for op, layer, stage in terms}
    stages[Op.HEAD, last] = projection("head", "final_norm")
    stages[Op.LISTEN, last] = _Stage(0, "item")
    stages[Op.SAMPLE, last] = _Stage(layout.matrices["head"].blocks, "block")
    return stages


def _check_operands(stage: _Stage, tasks: list[Placed]) -> None:
    for placed in tasks:
        task = placed.task
        operands = (task.weights, task.columns, task.gain, task.bias, task.window)
        if operands != stage.operands:
            fields = zip(_Operands._fields, operands, stage.operands, strict=True)
            wrong = (f"{name} {found}, not {right}" for name, found, right in fields if found != right)
            raise UnsafeProgramError(f"{placed} has {' and '.join(wrong)}")


def _check_turns(name: str, tasks: list[Placed]) -> None:
    for placed in tasks:
        if placed.task.count != len(tasks):
            raise UnsafeProgramError(
                f"{placed} counts {placed.task.count} shares, and there are {len(tasks)}"
            )
    # A worker's turn is like a share of one item.
    shares = [Placed(task._replace(count=1), worker) for task, worker in tasks]
    _check_shares(name, max(len(tasks), 1), "turn", shares)


def _check_shares(name: str, items: int, item: str, tasks: list[Placed]) -> None:
    for placed in tasks:
        if not 0 <= placed.task.first <= placed.task.first + placed.task.count <= items:
            raise UnsafeProgramError(f"{placed} reaches outside the {items} {item}s of its stage")
    covered, previous = 0, None
    for placed in sorted((placed for placed in tasks if placed.task.count), key=lambda p: p.task.first):
        if placed.task.first < covered:
            raise UnsafeProgramError(f"{previous} and {placed} both do {item} {placed.task.first}")
        if placed.task.first > covered:
            break
        covered, previous = covered + placed.task.count, placed
    if covered < items:
        raise UnsafeProgramError(f"no task does {item} {covered} of {name}")


def _check_residual_rows(queues: list[list[Placed]]) -> None:
    """A worker's shared memory holds one run of the residual stream's rows, and no other worker sees it.

    Each stage covers all rows, so a worker that makes terms also has their sum.
    """
    by_worker: dict[int, Placed] = {}
    by_rows: dict[tuple[int, int], Placed] = {}
    for queue in queues:
        for placed in queue:
            task = placed.task
            if task.op not in RESIDUAL_OPS or not task.count:
                continue
            neighbour = by_worker.setdefault(placed.worker, placed)
            if (neighbour.task.first, neighbour.task.count) != (task.first, task.count):
                raise UnsafeProgramError(
                    f"{neighbour} and {placed} keep different residual rows in one place"
                )
            owner = by_rows.setdefault((task.first, task.count), placed)
            if owner.worker != placed.worker:
                raise UnsafeProgramError(f"{placed} needs the residual rows that {owner} keeps")


def _check_step_ends(queues: list[list[Placed]]) -> None:
    """SAMPLE seals the step's KV for the producer, and is the only way out of the loop.

    Nobody leaves it before all workers of all ranks have entered it. So no step overlaps the next, but for
    SAMPLE's own messages.
    """
    for worker, queue in enumerate(queues):
        last = queue[-1].task
        if last.op is not Op.SAMPLE:
            raise UnsafeProgramError(f"the queue of SM {worker} ends with {last}, not with SAMPLE")
        # It reads logits back with no fence, which only the thread that wrote them may do.
        heads = [(task.first, task.count) for task, _ in queue if task.op is Op.HEAD and task.count]
        if heads != [(last.first, last.count)] * bool(last.count):
            raise UnsafeProgramError(f"{queue[-1]} does not have the blocks of that SM's one HEAD")
    listeners = [str(placed) for queue in queues for placed in queue if placed.task.op is Op.LISTEN]
    if len(listeners) != 1:
        raise UnsafeProgramError(f"one task must LISTEN to the host, not {' and '.join(listeners) or 'none'}")
