"""Whatever the routing, the experts' shares are sound, and the one routing table is used in turn."""

from legato.checkpoint.spec import ExpertsSpec
from legato.plan.abi import BLOCK_ROWS, Op, Task
from legato.plan.check.table import Placed, UnsafeProgramError
from legato.plan.layout import padded


def expert_blocks(experts: ExpertsSpec) -> int:
    """The row blocks of one expert's gate and up."""
    return 2 * padded(experts.width) // BLOCK_ROWS


def nominal_share(task: Task, experts: ExpertsSpec) -> range:
    """The blocks of an EXPERT_GATE_UP when all rows choose alike, and the rank holds all that they chose.

    Turns 0 to n - 1 divide any number of blocks without gap or overlap. None is empty if there are n
    blocks or more. Other routings have more blocks than this one, or with several holders perhaps fewer.
    """
    blocks = experts.chosen * expert_blocks(experts)
    return range(blocks * task.first // task.count, blocks * (task.first + 1) // task.count)


def check_routing(queue: list[Placed], experts: ExpertsSpec) -> None:
    """The producer reads the table before each expert tile, and the warps take that tile before they route
    again. So with a tile in every expert task, and such a task after every ROUTE, the table never changes
    under the producer, and it misses no phase of the barrier that announces one.

    With several holders an expert task may have no tile, so ROUTE takes an empty one to the same end.
    """
    route: Placed | None = None
    unused: Placed | None = None
    for placed in queue:
        task = placed.task
        if task.op is Op.ROUTE:
            if unused:
                break
            route, unused = placed, placed if experts.holders == 1 else None
        elif task.op is Op.EXPERT_GATE_UP or task.op is Op.EXPERT_DOWN:
            if route is None or route.task.layer != task.layer:
                latest = f"that of {route.task}" if route else "none in this step"
                raise UnsafeProgramError(f"{placed} needs the routing of its layer, and has {latest}")
            if not (nominal_share(task, experts) if task.op is Op.EXPERT_GATE_UP else task.count):
                # Harmless with several holders, but the proofs would miss its posts under other routings.
                raise UnsafeProgramError(f"{placed} may get no block, even of all the chosen experts")
            unused = None
    if unused:
        raise UnsafeProgramError(f"no expert task follows {unused}, so its producer may miss that routing")
