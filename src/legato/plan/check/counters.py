"""A counter is full only when every writer of its value is done, and is then exactly full.

A step is a barrier across the machine, so each starts with all counts at step * arrivals. Within one,
nothing holds an idle task back, so no two values may share a counter.
"""

from legato.plan.abi import NONE
from legato.plan.check.effects import COUNTED
from legato.plan.check.mail import Value, Values
from legato.plan.check.memory import Region
from legato.plan.check.table import Placed, UnsafeProgramError


def check_counters(queues: list[list[Placed]], values: Values) -> list[Region]:
    """Returns the counters' words, which must overlap nothing."""
    counted = [value for value in values.values() if value.place.encoding is COUNTED]
    writers = {id(post.placed) for value in counted for post in value.posts}
    for queue in queues:
        for placed in queue:
            if placed.task.signal != NONE and id(placed) not in writers:
                raise UnsafeProgramError(f"{placed} signals, and writes no value that has a counter")
    return [_check_counter(value) for value in counted]


def _check_counter(value: Value) -> Region:
    reader = value.waits[0].placed
    counter = reader.task.counter
    signals = [post for post in value.posts if post.placed.task.signal != NONE]
    for _, placed, _ in signals:
        if placed.task.signal != counter:
            raise UnsafeProgramError(
                f"{placed} signals word {placed.task.signal}, but {reader} counts {value} at word {counter}"
            )
    # A signal follows a barrier, so it covers all that its worker wrote before.
    last_signals = {post.placed.worker: post.turn for post in signals}
    for _, placed, turn in value.posts:
        if turn > last_signals.get(placed.worker, -1):
            raise UnsafeProgramError(f"no signal covers what {placed} writes of {value}")
    for _, placed, _ in value.waits:
        if (placed.task.counter, placed.task.arrivals) != (counter, len(signals)):
            raise UnsafeProgramError(
                f"{placed} waits for {placed.task.arrivals} signals at word {placed.task.counter}, "
                f"but {value} has {len(signals)} at word {counter}"
            )
    return Region(counter, 1, f"the counter of {value}", reader)
