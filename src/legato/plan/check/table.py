"""Reads a Program back from the very words that the kernel executes."""

from itertools import pairwise
from typing import Any, NamedTuple

from legato.errors import KernelError
from legato.plan.abi import PLACE_BITS, TASK_WORDS, Task
from legato.plan.program import Program
from legato.plan.stage import Stage

_LINKED = ("tiles_low", "tiles_high", "codec")


class UnsafeProgramError(KernelError):
    """The checker could not prove a program safe."""

    def __str__(self) -> str:
        return f"unsafe program: {super().__str__()}"


class Placed(NamedTuple):
    """A task, the worker that runs it, and the stage that it claims to be of."""

    task: Task
    worker: int
    stage: Stage[Any]

    @property
    def name(self) -> str:
        return self.stage.describe(self.task)

    def __str__(self) -> str:
        return f"{self.name} on SM {self.worker}"


def decode_queues(program: Program) -> list[list[Placed]]:
    try:
        words = program.table()
    except OverflowError:
        raise UnsafeProgramError("a task has a field that does not fit 32 bits") from None
    fields = [words[field::TASK_WORDS] for field in range(TASK_WORDS)]
    for name, indices, known in zip(("op", "stage"), fields, (program.ops, program.stages), strict=False):
        if unknown := set(indices) - set(range(len(known))):
            raise UnsafeProgramError(f"the program has no {name} {min(unknown)}")
    tasks = list(map(Task._make, zip(*fields, strict=True)))

    starts, workers = program.queue_starts(), program.machine.workers
    if len(starts) != workers + 1 or starts[0] != 0 or starts[-1] != len(tasks):
        raise UnsafeProgramError(f"the queues do not divide the {len(tasks)} tasks among {workers} SMs")
    queues = []
    for worker, (start, stop) in enumerate(pairwise(starts)):
        if not 0 < stop - start <= 1 << PLACE_BITS:
            raise UnsafeProgramError(
                f"SM {worker} has {stop - start} tasks, and a queue holds from 1 to {1 << PLACE_BITS}"
            )
        queues.append([Placed(task, worker, program.stages[task.stage]) for task in tasks[start:stop]])
    for name in _LINKED:
        if any(words[Task._fields.index(name) :: TASK_WORDS]):
            linked = next(placed for queue in queues for placed in queue if getattr(placed.task, name))
            raise UnsafeProgramError(f"{linked} sets {name}, which only its launcher may")
    return queues
