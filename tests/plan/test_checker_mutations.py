"""The checker against an independent simulation: it must reject whatever is seen to misbehave."""

import random
from collections import Counter
from functools import cache

import pytest
from plan.mutations import (
    COUNTER_MUTATIONS,
    EXPERT_MUTATIONS,
    MUTATIONS,
    SPECULATIVE_MUTATIONS,
    Mutant,
    idle_poller,
)
from plan.rank_mutations import RANK_MUTATIONS, shared_expert_mailboxes
from plan.shapes import shape
from plan.simulation.faults import MisbehavedError
from plan.simulation.launch import simulate

from legato.errors import KernelError
from legato.model.spec import Split
from legato.plan.abi import MAX_ROWS, is_wide
from legato.plan.check.checker import check
from legato.plan.planner import plan
from legato.plan.program import Machine

# Each sequence's position, and whether all choose the same experts. Those at 255 and 511 cross into another
# span within the run, and one at 554 leaves a window's first span.
SCENES = [((255, 0), False), ((511, 554, 3), True), ((0,), False), ((554, 255), False)]
FULL_BATCH = (tuple(range(0, 16 * 85, 85)), False)
TRIALS = 40  # of each kind
RACES = (idle_poller, shared_expert_mailboxes)

TINY = {"hidden": 32, "width": 32, "kv_heads": 1, "vocab": 20}
DENSE = shape(**TINY)
WINDOWED = shape(**TINY, group=2, windows=(300, None))
EXPERTS = shape(**TINY, experts=(5, 2, 32), whole_norm=True)
MIXED = shape(**TINY, experts=(9, 1, 32), windows=(None, None, None), dense_layers=[1])
SPLIT = shape(**TINY, group=3, split=Split(3))
SPLIT_EXPERTS = shape(**TINY, group=2, experts=(5, 2, 32), whole_norm=True, split=Split(2))
PARTITIONED_EXPERTS = shape(**TINY, group=2, experts=(3, 1, 32), split=Split(2, by_experts=True))
WIDE_PARTITIONED_EXPERTS = shape(**TINY, group=2, experts=(4, 1, 128), split=Split(2, by_experts=True))

PLANS = {
    "two SMs": (DENSE, Machine(2)),
    "seven SMs": (DENSE, Machine(7)),
    "window": (WINDOWED, Machine(5)),
    "kept": (shape(hidden=40, width=32, kv_heads=2, vocab=12, extras=True), Machine(3), True),
    "experts": (EXPERTS, Machine(5)),
    "batch": (DENSE, Machine(6), False, 8),
    "batch with a window": (WINDOWED, Machine(3), False, 16),
    "batch of experts": (EXPERTS, Machine(3), False, 16),
    "batch of both MLPs": (MIXED, Machine(5), False, 8),
    "drafts with a window": (WINDOWED, Machine(4), False, 16, True),
    "drafts of experts": (EXPERTS, Machine(4), False, 8, True),
    "three ranks": (SPLIT, Machine(2)),
    "ranks with a whole norm": (SPLIT_EXPERTS, Machine(3)),
    "batch on ranks": (SPLIT_EXPERTS, Machine(2), False, 8),
    "partitioned experts": (PARTITIONED_EXPERTS, Machine(5)),
    "drafts of partitioned experts": (PARTITIONED_EXPERTS, Machine(2), False, 8, True),
}
# Only these have workers that sit out a whole layer. They are slow to simulate, so they are kept for them.
SPARSE_PLANS = {
    "idle SMs": (DENSE, Machine(30)),
    "batch on idle SMs": (EXPERTS, Machine(30), False, 8),
    "drafts on idle SMs": (DENSE, Machine(30), False, 8, True),
    "partitioned experts on idle SMs": (WIDE_PARTITIONED_EXPERTS, Machine(26)),
}
if is_wide(MAX_ROWS):
    SPARSE_PLANS |= {
        "wide drafts of experts": (EXPERTS, Machine(5), False, MAX_ROWS, True),
        "wide partitioned experts": (PARTITIONED_EXPERTS, Machine(3), False, MAX_ROWS),
    }


@cache
def planned(name):
    return plan(*(PLANS | SPARSE_PLANS)[name])


@cache
def right_results(name, scene):
    return simulate(planned(name), *scene, seed=0)


def misbehaves(program, name, rng, scenes, suspects=()):
    suspects = suspects or [w for w, queue in enumerate(program.queues) if queue != planned(name).queues[w]]
    for scene in scenes:
        right = right_results(name, scene)
        try:
            simulate(program, *scene, rng.random(), suspects, right)
        except MisbehavedError:
            return True
    return False


def is_accepted(program):
    try:
        check(program)
    except KernelError:
        return False
    return True


@pytest.mark.parametrize("name", PLANS | SPARSE_PLANS)
def test_the_simulation_finds_nothing_wrong_with_the_planners_programs(name):
    assert not misbehaves(planned(name), name, random.Random(name), [*SCENES, FULL_BATCH])


def trials():
    batches = [name for name in PLANS if planned(name).width > 1]
    with_experts = [name for name in PLANS if planned(name).spec.experts]
    split = [name for name in PLANS if planned(name).ranks > 1]
    wide = [name for name in SPARSE_PLANS if is_wide(planned(name).width)]
    for mutations, names, count in (
        (MUTATIONS, [*PLANS], TRIALS),
        (COUNTER_MUTATIONS, batches, TRIALS),
        (EXPERT_MUTATIONS, with_experts, TRIALS),
        (RANK_MUTATIONS, split, TRIALS // 2),
        ([idle_poller], ["idle SMs", "batch on idle SMs"], TRIALS // 3),
        (SPECULATIVE_MUTATIONS, ["drafts on idle SMs"], TRIALS // 5),
        (COUNTER_MUTATIONS, wide, len(wide)),
        ([shared_expert_mailboxes], ["partitioned experts on idle SMs"], TRIALS // 5),
    ):
        for mutate in mutations:
            for trial in range(count):
                yield mutate, trial, names[trial % len(names)]


@pytest.mark.slow
def test_every_mutation_that_misbehaves_is_rejected():
    unsafe, accepted = Counter(), 0
    for mutate, trial, name in trials():
        rng = random.Random(f"{mutate.__name__} {trial}")
        mutant = Mutant(planned(name), rng)
        mutate(mutant)
        passed = is_accepted(mutant.program)
        accepted += passed
        # A rejected mutant only adds to a count, so it gets one run, unless it is a race that few runs lose.
        scenes = SCENES if passed or mutate in RACES else SCENES[:1]
        misbehaved = misbehaves(mutant.program, name, rng, scenes, mutant.suspects)
        assert not (passed and misbehaved), f"trial {trial} of {mutate.__name__} is unsafe, and was accepted"
        unsafe[mutate.__name__] += misbehaved
    assert unsafe.total() >= 1000
    assert [name for name, count in unsafe.items() if not count] == []
    assert accepted >= 50, "a checker that rejects any change at all proves nothing"
