"""Starts every thread of every rank on the program's table."""

import random

from plan.simulation.attention import attend, merge
from plan.simulation.faults import require
from plan.simulation.gemv import gemv, norm, route
from plan.simulation.producer import Producer
from plan.simulation.residual import embed, sum_ranks
from plan.simulation.sampling import listen, sample
from plan.simulation.scene import Scene
from plan.simulation.scheduler import run_threads
from plan.simulation.seats import STEPS
from plan.simulation.state import WARPS, Rank, Worker
from plan.simulation.warp import Warp

from legato.plan.abi import NONE, SLOT_BYTES, TASK_WORDS, Task

OPS = {
    "Gemv": gemv,
    "Norm": norm,
    "AllReduce": sum_ranks,
    "Embed": embed,
    "Attend": attend,
    "Merge": merge,
    "Route": route,
    "Listen": listen,
    "Sample": sample,
}


def consume(me):
    for step in range(STEPS):
        me.enter(step)
        for task in me.worker.queue:
            yield from OPS[task.kind](me, task)
            if me.scene.wide and task.signal != NONE:
                yield from me.signal(task)


def read_queues(program):
    words, starts = program.table(), program.queue_starts()
    tasks = [Task(*words[at : at + TASK_WORDS]) for at in range(0, len(words), TASK_WORDS)]
    tasks = [task._replace(kind=program.ops[task.kind].__name__) for task in tasks]
    return [tasks[starts[worker] : starts[worker + 1]] for worker in range(len(starts) - 1)]


def simulate(program, positions, alike, seed, suspects=(), expected=None):
    """Each rank's results, with a sequence at each of `positions` that fits. Raises MisbehavedError.

    If `alike`, all rows choose the same experts. On one rank, some threads of one of `suspects` are starved,
    or now and then all that it has. The run ends at the first result that is not the `expected` one.
    """
    shared, scene, rng = program.shared, Scene(program, positions, alike), random.Random(seed)
    others = 8 * shared.staged_bytes + 4 * program.width * shared.residual_rows
    require(shared.slots * SLOT_BYTES + others <= shared.total_bytes, "shared memory overflows")

    ranks = [Rank(index, program, expected and expected[index]) for index in range(program.ranks)]
    queues = read_queues(program)
    slow_rank, slow_workers = rng.choice(ranks), [rng.choice(suspects or range(len(queues)))]
    slow_threads = rng.choice([(), (0,), (0,), (1,), (0, 1), (WARPS,)])
    if len(ranks) > 1 and not slow_threads:
        slow_workers, slow_threads = range(len(queues)), range(WARPS + 1)
    eager, starved = [], []
    for worker in (Worker(rank, index, queue) for rank in ranks for index, queue in enumerate(queues)):
        warps = (consume(Warp(scene, ranks, worker, index)) for index in range(WARPS))
        for index, thread in enumerate([*warps, Producer(scene, worker).loop()]):
            is_slow = worker.rank is slow_rank and worker.index in slow_workers and index in slow_threads
            (starved if is_slow else eager).append(thread)
    run_threads(eager, starved, rng)
    results = [rank.results for rank in ranks]
    require(expected in (None, results), "missing result")
    return results
