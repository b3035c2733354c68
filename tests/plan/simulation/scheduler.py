"""Interleaves threads at random. A thread is a generator that yields where another may overtake it.

It yields None to go on, or a `Bell` to sleep until that rings.
"""

from plan.simulation.faults import require

LONGEST_BURST = 8
ENDED = object()


class Bell(list):
    """Those who sleep until something changes, each with the list of runnable threads that it returns to."""

    def ring(self):
        for thread, runnable in self:
            runnable.append(thread)
        self.clear()


def run_threads(eager, starved, rng):
    """To their ends. A starved thread moves only when no eager one can."""
    unfinished = len(eager) + len(starved)
    while runnable := eager or starved:
        thread = runnable.pop(int(rng.random() * len(runnable)))
        for _ in range(1 + int(rng.random() * LONGEST_BURST) if runnable is eager else 1):
            if (bell := next(thread, ENDED)) is not None:
                break
        if bell is None:
            runnable.append(thread)
        elif bell is ENDED:
            unfinished -= 1
        else:
            bell.append((thread, runnable))
    require(not unfinished, "hang")
