"""What the checker accepts of a split model, and what it says about each kind of fault."""

import cProfile
import pstats
from dataclasses import replace

import pytest
from plan.mutations import Mutant, recount, renumber_turns, seals
from plan.rank_mutations import move_exchange, one_terms_mailbox, retag_terms, share_between_layers
from plan.refusals import assert_refused, stage
from plan.shapes import BUILDS, benchmark_shape, shape

from legato.errors import KernelError
from legato.model.spec import Split
from legato.plan.abi import NONE
from legato.plan.check.checker import check
from legato.plan.layout import WeightLayout
from legato.plan.ops.route import Route
from legato.plan.planner import plan, plan_unchecked
from legato.plan.program import Machine, Program

TINY = {"hidden": 32, "width": 64, "kv_heads": 2, "vocab": 8}


@pytest.mark.parametrize(("width", "speculative"), BUILDS)
@pytest.mark.parametrize(
    ("name", "by_experts"), [("Llama-3.1-70B", False), ("Mixtral-8x7B", False), ("Mixtral-8x7B", True)]
)
def test_large_models_on_8_ranks_are_accepted(name, by_experts, width, speculative):
    spec = benchmark_shape(name, Split(8, by_experts))
    program = plan_unchecked(spec, Machine(132), width=width, speculative=speculative)
    assert check(program).tasks > 800 * len(spec.layers)


def test_a_task_of_8_ranks_takes_under_a_hundred_calls():
    program = plan_unchecked(benchmark_shape("Mixtral-8x7B", Split(8, True)), Machine(132), width=16)
    with cProfile.Profile() as profile:
        tasks = check(program).tasks
    assert pstats.Stats(profile).total_calls / tasks < 100


@pytest.mark.parametrize("by_experts", [False, True])
@pytest.mark.parametrize(("width", "speculative"), [(1, False), (8, True)])
def test_a_narrow_model_is_accepted_where_most_sms_idle(by_experts, width, speculative):
    layers = {"windows": (None, 300, 1, None), "experts": (3, 2, 128), "dense_layers": [2]}
    spec = shape(**TINY, **layers, whole_norm=True, split=Split(2, by_experts))
    for workers in (1, 2, 5, 25, 33, 65, 148):
        assert check(plan_unchecked(spec, Machine(workers), False, width, speculative)).waits > workers


def test_plan_checks_a_split_model_too(monkeypatch):
    monkeypatch.setattr(Route, "may_go_unawaited", False)
    with pytest.raises(
        KernelError, match=r"ROUTER of layer 1 .* may overwrite `layers.0.router` while ROUTE"
    ):
        plan(shape(**TINY, experts=(4, 1, 128), split=Split(2, by_experts=True)), Machine(31))


@pytest.fixture
def mutant():
    return Mutant(plan(shape(**TINY, whole_norm=True, split=Split(2)), Machine(6), width=8))


def with_experts(by_experts, **build):
    """Every worker has a part of the experts, and some have nothing else."""
    spec = shape(**TINY, experts=(4, 2, 256), split=Split(2, by_experts))
    return Mutant(plan(spec, Machine(40), **build))


def test_one_mailbox_cannot_serve_both_sums(mutant):
    one_terms_mailbox(mutant)
    assert_refused(
        mutant.program,
        r"may overwrite `[\w.]+ terms` while SUM_\w+ .* of another rank waits for it",
    )


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        ("OUT", {"exchange": 0}, r"`layers.1.out terms` at inbox word \d+ .* has it at inbox word 0"),
        ("OUT", {"target_tag": 1}, r"`layers.1.out terms` .* with tag 2 .* with tag 1"),
        ("OUT", {"signal": 0}, r"OUT of layer 1 .* signals, and writes no value that has a counter"),
        ("DOWN", {"pitch": 40}, r"`layers.1.down terms` .* pitch 32, but DOWN .* pitch 40"),
        ("SUM_OUT", {"source_tag": 1}, r"SUM_OUT of layer 1 .* `layers.1.out terms` .* with tag 1"),
        ("SUM_OUT", {"count": 0}, "no task does block 0 of SUM_OUT of layer 1"),
        (
            "SUM_DOWN",
            {"signal": NONE},
            r"no signal covers what SUM_DOWN of layer 1 .* writes of `layers.1.down`",
        ),
        ("SUM_DOWN", {"epilogue": 4}, r"SUM_DOWN of layer 1 .* has epilogue 4, not 32"),
        ("QKV", {"exchange": NONE}, r"`layers.1.qkv gathered` .* inbox word -1"),
        ("ATTEND", {"exchange": 0}, r"`layers.1.qkv gathered` .* inbox word 0"),
    ],
)
def test_a_wrong_field_is_named(mutant, op, fields, message):
    queue, i = mutant.find(stage(op, 1))[0]
    queue[i] = queue[i]._replace(**fields)
    assert_refused(mutant.program, message)


def test_every_worker_must_look_for_the_summaries_where_they_are(mutant):
    mutant.queues[3][-1] = mutant.queues[3][-1]._replace(exchange=0)
    assert_refused(mutant.program, r"SAMPLE .* on SM 3 has `summaries` at inbox word 0")


@pytest.mark.parametrize(
    ("name", "shift", "message"),
    [
        ("terms 1", 2, "`layers.0.out terms` misaligned"),
        ("terms 1", -4, r"`layers.0.qkv gathered` and `layers.0.out terms` .* of an inbox's section"),
        ("terms 0", -4, r"`embed terms` outside the \d+ words of an inbox's section"),
        ("messages", 4, r"`summaries` outside the \d+ words of an inbox's section"),
    ],
)
def test_a_misplaced_exchange_is_named(mutant, name, shift, message):
    offset = mutant.base.exchanges[name].offset
    move_exchange(mutant, offset, offset + shift)
    assert_refused(mutant.program, message)


def test_sections_must_keep_the_inbox_aligned(mutant, monkeypatch):
    monkeypatch.setattr(Program, "inbox_words", mutant.base.inbox_words + 2)
    assert_refused(mutant.program, "misalign the second rank's")


@pytest.mark.parametrize(
    ("tag", "message"),
    [(0, "uses tag 0"), (1, "`embed terms` and `layers.0.down terms` .* with one tag"), (4, "uses tag 4")],
)
def test_stale_terms_cannot_pass_for_fresh_ones(mutant, tag, message):
    queue, i = mutant.find(stage("SUM_DOWN", 0))[0]
    retag_terms(mutant, queue[i], tag)
    assert_refused(mutant.program, message)


def test_a_sum_has_the_rows_of_its_workers_terms(mutant):
    (queue, i), (other, j) = mutant.find(stage("SUM_OUT", 1))[:2]
    queue[i], other[j] = other[j], queue[i]
    assert_refused(mutant.program, r"SUM_OUT of layer 1 \[1:2\] on SM 0 keep different residual rows")


def test_a_sum_cannot_come_before_its_terms(mutant):
    queue, i = mutant.find(stage("SUM_OUT", 1))[0]
    queue.insert(i - 1, queue.pop(i))
    assert_refused(mutant.program, r"deadlock: SUM_OUT .* waits for `layers.1.out terms` from OUT")


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (Split(1), "partitioned among 2 ranks of 1"),
        (Split(4, True), "partitioned among 2 ranks of 4"),
        (Split(17), "from 1 to 16 ranks, not 17"),
    ],
)
def test_a_wrong_count_of_ranks_is_named(split, message):
    program = with_experts(by_experts=True).base
    layout = WeightLayout(replace(program.graph, spec=replace(program.spec, split=split)))
    assert_refused(replace(program, layout=layout), message)


@pytest.mark.parametrize("width", [1, 8])
def test_layers_may_share_what_only_a_task_with_blocks_reads(width):
    """But not the scores, which ROUTE reads before it knows."""
    mutant = with_experts(by_experts=True, width=width)
    share_between_layers(mutant, "out")
    share_between_layers(mutant, "expert_gate_up")
    assert check(mutant.program).posts == check(mutant.base).posts
    share_between_layers(mutant, "router")
    assert_refused(mutant.program, r"may overwrite `layers.0.router` while ROUTE of layer 0")


def test_a_wait_that_a_routing_may_skip_hands_no_kv_over():
    def sealed_by_one_part(by_experts):
        """Of a worker whose only counter since ATTEND is the one that the part awaits."""
        mutant = with_experts(by_experts, width=8, speculative=True)
        busy = [queue for op in ("OUT", "ROUTER") for queue, _ in mutant.find(stage(op, 1))]
        parts = mutant.find(stage("EXPERT_GATE_UP", 1))
        kept, at = next((queue, i) for queue, i in parts if queue not in busy)
        for queue, i in parts:
            if queue is not kept:
                recount(mutant, queue.pop(i).signal, -1)
                if queue not in busy or queue[i].op != "EXPERT_DOWN":
                    del queue[i - 1]
        renumber_turns(mutant, "ROUTE", 1)
        renumber_turns(mutant, "EXPERT_GATE_UP", 1)
        mutant.edit_all(seals, counter=kept[at].signal, arrivals=1)
        return mutant.program

    assert check(sealed_by_one_part(by_experts=False)).tasks
    assert_refused(sealed_by_one_part(by_experts=True), "no chain of counters shows SAMPLE")
