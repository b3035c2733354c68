from dataclasses import replace

import pytest
from tiny_models import TINY, write_config
from traced_tasks import traced_task

from legato.bench.traffic import step_kv_bytes
from legato.checkpoint.checkpoint import open_checkpoint
from legato.model.cost import step_weight_bytes
from legato.oracle.ranks import Ranks
from legato.oracle.trace.breakdown import OpTime, breakdown
from legato.oracle.trace.reads import bytes_by_op
from legato.oracle.trace.summary import summary
from legato.oracle.trace.timeline import Span


def test_an_ops_wall_time_runs_from_the_previous_stages_last_end_to_its_own(small_trace):
    assert breakdown(small_trace) == [
        OpTime("QKV", stages=1, workers=2, wall=40, read=20, split=[10, 20, 5]),
        OpTime("ATTEND", stages=1, workers=1, wall=10, read=1, split=[12, 0, 8]),
        OpTime("DOWN", stages=1, workers=2, wall=50, read=29, split=[5, 35, 8]),
    ]


def test_a_stage_that_ends_in_the_shadow_of_the_one_before_takes_no_time(small_trace):
    first, second = small_trace.tracks
    listening = replace(small_trace, tracks=[first, [*second, Span(traced_task("LISTEN", 1), 90, 90, 0, 95)]])
    assert [row.wall for row in breakdown(listening)] == [40, 10, 50, 0]


def test_the_rows_add_up_to_the_step_and_to_the_ceiling(large_trace):
    rows = breakdown(large_trace)
    assert sum(row.wall for row in rows) == pytest.approx(max(track[-1].end for track in large_trace.tracks))
    assert sum(row.read for row in rows) == pytest.approx(large_trace.ceiling)


@pytest.mark.parametrize("name", TINY)
def test_the_ops_share_out_the_bytes_that_bench_counts(name, tmp_path):
    graph = open_checkpoint(write_config(TINY[name], tmp_path), "dummy").graph
    spec = graph.spec
    used = {index: 4 for index, layer in enumerate(spec.layers) if layer[1] == spec.experts}
    op_bytes = bytes_by_op(graph, [500, 500], used, {})
    assert sum(op_bytes.values()) == step_weight_bytes(graph, 4) + 2 * step_kv_bytes(graph, range(500, 501))
    assert ("EXPERT_DOWN" in op_bytes) == bool(spec.experts)
    assert op_bytes["HEAD"] == 2 * (spec.vocab + 1) * spec.hidden


def test_the_routing_gap_runs_from_the_last_end_of_out_to_the_first_expert_tile(expert_trace):
    assert expert_trace.routing_gaps == [(20, 45)]
    assert "25.00 µs a layer, 25.0% of the step" in summary(expert_trace)


def test_of_several_ranks_the_routing_gap_is_that_of_the_last_to_reach_it(expert_trace):
    late = [[Span(task, a + 40, b + 40, wait, c + 40) for task, a, b, wait, c in expert_trace.tracks[1]]]
    assert replace(expert_trace, tracks=expert_trace.tracks[:1] + late, ranks=Ranks(2)).routing_gaps == [
        (58, 89)
    ]


def test_the_summary_says_how_long_each_rank_waits_in_sums(ranks_trace):
    assert ranks_trace.layer_bounds == [(0, 100)]
    for phrase in ("SMs: 2 a rank", "2 ranks in processes on cuda:0, cuda:1", "by rank: 32.0 / 3.0 µs"):
        assert phrase in summary(ranks_trace)


def test_the_summary_gives_the_time_above_the_ceiling_and_the_cost_of_tracing(small_trace):
    lines = [" ".join(line.split()) for line in summary(small_trace).splitlines()]
    assert "Op Stages Wall Read Above Each SMs Inputs Weights Compute" in lines
    assert "DOWN 1 50.0 29.0 21.0 21.00 2 5.0 35.0 8.0" in lines
    assert "Step 3 100.0 50.0 50.0" in lines
    assert lines[-2:] == [
        "Read ceiling: 100.0 MB in 50.0 µs (2,000.0 GB/s), 50.0% of the step",
        "Per token: 100.0 µs untraced, 102.0 µs traced (tracing costs +2.0%)",
    ]
