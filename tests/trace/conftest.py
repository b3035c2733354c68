import random
from dataclasses import replace
from itertools import groupby, pairwise

import pytest
from traced_tasks import traced_task

from legato.model.spec import AttentionSpec, MlpSpec, ModelSpec, RopeSpec
from legato.oracle.ranks import Ranks
from legato.oracle.trace.reads import bytes_by_op
from legato.oracle.trace.timeline import Span, Task, TokenTimes, Trace
from legato.plan.planner import plan
from legato.plan.program import Machine


@pytest.fixture(scope="session")
def small_trace():
    """One layer on two SMs, in round figures. The step takes 100 µs, and its bytes 50."""
    qkv, attend, down = (
        traced_task("QKV", count=4),
        traced_task("ATTEND", count=1),
        traced_task("DOWN", count=2),
    )
    tracks = [
        [Span(qkv, 0, 10, 15, 30), Span(attend, 30, 42, 0, 50), Span(down, 50, 52, 40, 100)],
        [
            Span(traced_task("QKV", first=4, count=4), 0, 10, 25, 40),
            Span(traced_task("DOWN", first=2, count=2), 44, 52, 30, 90),
        ],
    ]
    op_bytes = {"QKV": 40_000_000, "ATTEND": 2_000_000, "DOWN": 58_000_000}
    return Trace("org/model", "cuda", "Card", 128, tracks, op_bytes, 50.0, TokenTimes(102.0, 100.0))


@pytest.fixture(scope="session")
def expert_trace(small_trace):
    """One layer with experts on two SMs. Its routing gap lasts from 20 to 45 µs."""
    ops = "QKV", "OUT", "ROUTER", "ROUTE", "EXPERT_GATE_UP", "EXPERT_DOWN"
    ends_by_sm = (0, 10, 20, 30, 44, 80, 100), (0, 10, 18, 30, 48, 80, 100)
    tracks = [
        [
            Span(traced_task(op), start, start + 1, 2, end)
            for op, (start, end) in zip(ops, pairwise(ends), strict=True)
        ]
        for ends in ends_by_sm
    ]
    return replace(small_trace, tracks=tracks)


@pytest.fixture(scope="session")
def ranks_trace(small_trace):
    """One layer on two ranks of two SMs. Rank 1 ends DOWN 30 µs late, and rank 0 waits for it in the sum."""
    tracks = [
        [
            Span(traced_task("QKV"), 0, 10, 0, 20),
            Span(traced_task("DOWN"), 20, 25, 0, end),
            Span(traced_task("SUM_DOWN"), end, 92, 0, 100),
        ]
        for end in (58, 62, 88, 90)
    ]
    return replace(small_trace, tracks=tracks, ranks=Ranks(2, processes=("cuda:0", "cuda:1")))


@pytest.fixture(scope="session")
def large_trace():
    """Invented times for a real program: 32 layers on 132 SMs."""
    mixer = AttentionSpec(32, 8, 64, 0.125, RopeSpec((1.0,) * 32))
    spec = ModelSpec(2048, 128_256, ((mixer, MlpSpec(8192)),) * 32, 1e-5, 4096)
    program = plan(spec, Machine(132))
    tasks = sorted((task.stage, sm, task) for sm, queue in enumerate(program.queues) for task in queue)
    tracks, arrival, chance = [[] for _ in program.queues], 0.0, random.Random(0)
    for index, entries in groupby(tasks, key=lambda entry: entry[0]):
        label, layer = program.stages[index].label, program.stages[index].node.layer
        for _, sm, task in entries:
            if label != "MERGE" and (label != "ATTEND" or task.first < mixer.kv_heads):
                start = tracks[sm][-1].end if tracks[sm] else 0.0
                ready = max(start, arrival) + chance.uniform(0.6, 1)
                tiles = 0 if label == "EMBED" else task.count * task.columns / 1024
                wait = max(0, tiles - 8) * chance.uniform(0.55, 0.6)
                named = Task(index, label, layer, program.describe(task), task.first, task.count)
                tracks[sm].append(Span(named, start, ready, wait, ready + wait + 0.1 * tiles + 0.6))
        arrival = max(track[-1].end for track in tracks if track)
    op_bytes = bytes_by_op(program.graph, [128], {}, {})
    ceiling, per_token = 0.85 * arrival, TokenTimes(arrival, arrival / 1.01)
    return Trace("invented/model", "cuda", "Card", 128, tracks, op_bytes, ceiling, per_token)
