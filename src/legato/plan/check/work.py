"""The tasks do the model's work: each piece once, with the right weights, where its state is kept."""

from operator import attrgetter

from legato.plan.abi import Task
from legato.plan.check.table import Placed, UnsafeProgramError
from legato.plan.program import Program

# The fields that all tasks of a stage share.
_OPERANDS = (
    *("kind", "epilogue", "weights", "columns", "norm_weight", "other_norm_weight", "bias"),
    *("window", "state", "rope", "shape"),
)
_operands = attrgetter(*_OPERANDS)


def check_work(program: Program, queues: list[list[Placed]]) -> None:
    by_stage: list[list[Placed]] = [[] for _ in program.stages]
    for queue in queues:
        for placed in queue:
            by_stage[placed.task.stage].append(placed)
    for index, (stage, tasks) in enumerate(zip(program.stages, by_stage, strict=True)):
        _check_operands(Task(program.ops.index(type(stage)), index, **stage.operands()), tasks)
        if (items := stage.items(program)) is None:
            _check_turns(str(stage), tasks)
        else:
            _check_parts(str(stage), items, stage.item, tasks)
    _check_residual_rows(queues)
    for op in program.ops:
        op.check(program, queues)


def _check_operands(right: Task, tasks: list[Placed]) -> None:
    wanted = _operands(right)
    for placed in tasks:
        if (operands := _operands(placed.task)) != wanted:
            fields = zip(_OPERANDS, operands, wanted, strict=True)
            wrong = (f"{name} {found}, not {value}" for name, found, value in fields if found != value)
            raise UnsafeProgramError(f"{placed} has {' and '.join(wrong)}")


def _check_turns(name: str, tasks: list[Placed]) -> None:
    for placed in tasks:
        if placed.task.count != len(tasks):
            raise UnsafeProgramError(f"{placed} counts {placed.task.count} parts, and there are {len(tasks)}")
    # A worker's turn is like a part of one item.
    parts = [placed._replace(task=placed.task._replace(count=1)) for placed in tasks]
    _check_parts(name, max(len(tasks), 1), "turn", parts)


def _check_parts(name: str, items: int, item: str, tasks: list[Placed]) -> None:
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
    """A worker's shared memory holds one run of the residual's rows, and no other worker sees it.

    Each stage covers all rows, so a worker that makes terms also has their sum. A draft's stream of another
    width starts anew in each pass, and so may lie otherwise.
    """
    by_worker: dict[tuple[int, int], Placed] = {}
    by_rows: dict[tuple[int, int, int], Placed] = {}
    for queue in queues:
        for placed in queue:
            if not placed.stage.keeps_rows or not (task := placed.task).count:
                continue
            width = placed.stage.node.width
            neighbour = by_worker.setdefault((width, placed.worker), placed)
            if (neighbour.task.first, neighbour.task.count) != (task.first, task.count):
                raise UnsafeProgramError(
                    f"{neighbour} and {placed} keep different residual rows in one place"
                )
            owner = by_rows.setdefault((width, task.first, task.count), placed)
            if owner.worker != placed.worker:
                raise UnsafeProgramError(f"{placed} needs the residual rows that {owner} keeps")
