"""A priority orders only its own caller's sequences, which trade the places that they got on arrival.

So it delays no other caller, and with one caller the order is vLLM's: by priority, and then by arrival.
"""

from bisect import bisect
from operator import attrgetter, gt, lt

from legato.engine.sequence import Sequence

by_place = attrgetter("place")


def enqueue(queue: list[Sequence], seq: Sequence) -> None:
    """The queue stays in order of place, and each caller's part of it in order of rank."""
    at = bisect(queue, seq.place, key=by_place)
    queue.insert(at, seq)
    for others, passes in (range(at - 1, -1, -1), lt), (range(at + 1, len(queue)), gt):
        for there in others:
            if (other := queue[there]).request.caller != seq.request.caller:
                continue
            if not passes(seq.rank, other.rank):
                break
            seq.place, other.place = other.place, seq.place
            queue[at], queue[there], at = other, seq, there


def to_preempt(running: list[Sequence]) -> Sequence:
    """The caller in the last place gives up its least urgent sequence.

    Those that decode trade no places, or a caller could hand an early one on for ever.
    """
    caller = running[-1].request.caller
    return max((seq for seq in running if seq.request.caller == caller), key=attrgetter("rank"))


def outranks(seq: Sequence, other: Sequence) -> bool:
    return seq.request.caller == other.request.caller and seq.request.priority < other.request.priority
