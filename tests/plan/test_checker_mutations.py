"""The checker against an independent simulation: it must reject whatever is seen to misbehave."""

import random
from collections import Counter
from functools import cache

import pytest
from plan.mutations import MUTATIONS, Mutant, idle_poller
from plan.shapes import shape
from plan.simulation import MisbehavedError, simulate

from legato.errors import KernelError
from legato.plan.check.checker import check
from legato.plan.planner import plan
from legato.plan.program import Machine

# The first two cross into another span within the run; the last leaves a window's first span.
POSITIONS = (255, 511, 0, 554)
TRIALS = 76  # of each kind

PLANS = [
    (shape(hidden=32, width=32, kv_heads=1, vocab=20), Machine(2), False),
    (shape(hidden=32, width=32, kv_heads=1, vocab=20), Machine(7), False),
    (shape(hidden=32, width=64, kv_heads=1, group=2, vocab=30, windows=(300, None)), Machine(5), False),
    (shape(hidden=40, width=32, kv_heads=2, vocab=12, extras=True), Machine(3), True),
    (shape(hidden=32, width=32, kv_heads=1, vocab=8), Machine(30), False),
]
# Only the last has workers that sit out a whole layer. It is slow to simulate, so it is kept for them.
WIDE = len(PLANS) - 1


@cache
def planned(index):
    return plan(*PLANS[index])


@cache
def right_results(index, position):
    return simulate(planned(index), position, seed=0)


def misbehaves(program, index, rng, runs):
    suspects = [w for w, queue in enumerate(program.queues) if queue != planned(index).queues[w]]
    for run in range(runs):
        position = POSITIONS[run % len(POSITIONS)]
        try:
            if simulate(program, position, rng.random(), suspects) != right_results(index, position):
                return True
        except MisbehavedError:
            return True
    return False


def is_accepted(program):
    try:
        check(program)
    except KernelError:
        return False
    return True


@pytest.mark.parametrize("index", range(len(PLANS)))
def test_the_simulation_finds_nothing_wrong_with_the_planners_programs(index):
    assert not misbehaves(planned(index), index, random.Random(index), runs=8)


@pytest.mark.slow
def test_every_mutation_that_misbehaves_is_rejected():
    unsafe, accepted = Counter(), 0
    for mutate in MUTATIONS:
        for trial in range(TRIALS // 4 if mutate is idle_poller else TRIALS):
            rng = random.Random(f"{mutate.__name__} {trial}")
            index = WIDE if mutate is idle_poller else trial % WIDE
            mutant = Mutant(planned(index), rng)
            mutate(mutant)
            passed = is_accepted(mutant.program)
            accepted += passed
            if misbehaves(mutant.program, index, rng, runs=4 if passed else 2):
                assert not passed, f"trial {trial} of {mutate.__name__} is unsafe, and was accepted"
                unsafe[mutate.__name__] += 1
    assert unsafe.total() >= 1000
    assert [mutate.__name__ for mutate in MUTATIONS if not unsafe[mutate.__name__]] == []
    assert accepted >= 50, "a checker that rejects any change at all proves nothing"
