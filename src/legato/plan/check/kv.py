"""With speculation, any worker may copy or overwrite in the next step the KV that any other appends in this.

So a chain of releases and acquires must lead from every ATTEND to the end of every worker's step. Only
counters make one: a tagged word orders nothing but itself. Each rank has its own KV and its own counters.

A set of workers is an integer with a bit for each.
"""

from collections import Counter, defaultdict

from legato.plan.abi import NONE
from legato.plan.check.effects import COUNTED, Action
from legato.plan.check.table import Placed, UnsafeProgramError


def check_kv_is_visible(actions: list[list[Action]], order: list[tuple[int, int]]) -> None:
    """counters.py has shown that a wait for a counter hears all its signals, and `order` has those first."""
    # A worker's last ATTEND stands for its earlier ones.
    writers = {a.placed.worker: a.placed for queue in actions for a in queue if a.kv.appends}
    acquired = [0] * len(actions)  # by each worker: those whose KV it sees
    released: dict[int, int] = defaultdict(int)  # by each counter
    signals: Counter[int] = Counter()
    for worker, turn in order:
        placed, waits, *_ = actions[worker][turn]
        for wait in waits:
            if wait.place.encoding is COUNTED and wait.is_heard:
                acquired[worker] |= released[placed.task.counter]
        if placed is writers.get(worker):
            acquired[worker] |= 1 << worker
        if placed.task.signal != NONE:
            released[placed.task.signal] |= acquired[worker]
            signals[placed.task.signal] += 1

    everyone = sum(1 << worker for worker in writers)
    for queue, seen in zip(actions, acquired, strict=True):
        last = queue[-1].placed
        if any(action.acquires for action in queue if action.placed is last):
            _check_last_wait(last, signals)
            seen |= released[last.task.counter]
        if unseen := everyone & ~seen:
            writer = writers[unseen.bit_length() - 1]
            raise UnsafeProgramError(f"no chain of counters shows {last} the KV that {writer} appends")


def _check_last_wait(last: Placed, signals: Counter[int]) -> None:
    """A queue's last task may await any counter. That adds no cycle, as no signal follows it."""
    counter, arrivals = last.task.counter, last.task.arrivals
    if counter not in signals:
        raise UnsafeProgramError(f"{last} waits for word {counter}, which is no counter")
    if arrivals != signals[counter]:
        raise UnsafeProgramError(
            f"{last} waits for {arrivals} signals at word {counter}, which has {signals[counter]}"
        )
