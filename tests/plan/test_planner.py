import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import groupby, pairwise

import pytest
from head_models import GATED, SLIDING
from hypothesis import given, settings
from mixed_layers import rope, spec_of
from plan.mutations import is_gemv, labelled_queues
from plan.shapes import programs, shape

from legato.errors import DeviceError, InputError, KernelError
from legato.plan.abi import NONE, SLOT_BYTES, WIDTHS
from legato.plan.cards import HOPPER
from legato.plan.limits import kernel_refusal, widest
from legato.plan.planner import plan, plan_unchecked
from legato.plan.program import Machine
from legato.plan.shared_memory import MAX_SLOTS, MIN_SLOTS

quick = settings(max_examples=40)


def tasks_by_stage(program):
    tasks = sorted((task for queue in labelled_queues(program) for task in queue), key=lambda task: task[1:3])
    return [list(own) for _, own in groupby(tasks, lambda task: task.stage)]


@quick
@given(programs())
def test_shares_cover_each_matrix_once_and_are_balanced(program):
    workers = program.machine.workers
    stages = [
        stage for stage in tasks_by_stage(program) if is_gemv(stage[0]) and stage[0].op != "EXPERT_GATE_UP"
    ]
    assert len(stages) == 4 * len(program.spec.layers) + 1
    for stage in stages:
        covered = [block for task in stage for block in range(task.first, task.first + task.count)]
        assert covered == list(range([*program.layout.matrices.values()][stage[0].weights].blocks))
        counts = [task.count for task in stage]
        assert max(counts) == -(-len(covered) // workers)
        if stage[0].op not in ("OUT", "DOWN", "EXPERT_DOWN"):  # those spare the workers that they can
            counts += [0] * (workers - len(stage))
        assert max(counts) - min(counts) <= 1


@quick
@given(programs().filter(lambda program: program.spec.experts))
def test_every_routing_spreads_the_experts_over_all_workers_that_can_get_a_block(program):
    experts = program.spec.experts
    for stage in (stage for stage in tasks_by_stage(program) if stage[0].op == "EXPERT_GATE_UP"):
        each = program.layout.matrices[f"layers.{stage[0].layer}.expert_gate_up"].blocks
        assert len(stage) == min(program.machine.workers, experts.top_k * each)
        for used in range(experts.top_k, min(experts.count, program.width * experts.top_k) + 1):
            parts = [[used * each * (task.first + end) // task.count for end in (0, 1)] for task in stage]
            assert all(first < stop for first, stop in parts)
            assert [0, *(stop for _, stop in parts)] == [*(first for first, _ in parts), used * each]


@quick
@given(programs())
def test_only_batches_have_counters_and_a_worker_signals_each_once(program):
    signals = [Counter(task.signal for task in queue if task.signal != NONE) for queue in program.queues]
    awaited = {task.counter: task.arrivals for queue in program.queues for task in queue if task.arrivals}
    assert sum(signals, Counter()) == awaited
    norms = sum("norm" in node.weights for node in program.graph.nodes.values()) * (program.width > 16)
    assert len(awaited) == (4 * len(program.spec.layers) + 1 + norms if program.width > 1 else 0)
    assert all(count == 1 for own in signals for count in own.values())


@quick
@given(programs())
def test_the_order_of_sums_depends_on_neither_workers_nor_width(program):
    """A row is summed whole by one task, and attention by a fixed number of splits."""

    def sums(program):
        tasks = (task for queue in labelled_queues(program) for task in queue if task.op != "SAMPLE")
        tasks = (task for task in tasks if not task.op.endswith("_NORM"))
        return program.head_shapes, {(task.op, task.layer, task.columns, task.window) for task in tasks}

    assert sums(program) == sums(plan_unchecked(program.spec, Machine(1)))


@quick
@given(programs().filter(lambda program: program.speculative))
def test_speculation_changes_no_task_but_sample(program):
    def work(program):
        """Where mailboxes lie aside."""
        tasks = ([task for task in queue if task.op != "SAMPLE"] for queue in labelled_queues(program))
        return [[(*task[:4], task.weights, task.arrivals) for task in queue] for queue in tasks]

    assert work(program) == work(plan_unchecked(program.spec, program.machine, width=program.width))


@quick
@given(programs())
def test_only_split_models_have_sums_and_each_follows_its_terms_at_once(program):
    pairs = [
        pair
        for queue in labelled_queues(program)
        for pair in pairwise(queue)
        if pair[1].op.startswith("SUM_")
    ]
    makers = [
        task
        for queue in labelled_queues(program)
        for task in queue
        if task.op in ("EMBED", "OUT", "DOWN", "EXPERT_DOWN")
    ]
    assert [terms for terms, _ in pairs] == (makers if program.ranks > 1 else [])
    for terms, total in pairs:
        assert total[1:5] == (terms.stage + 1, *terms[2:5])
        assert (total.exchange, total.source_tag) == (terms.exchange, terms.target_tag)


@quick
@given(programs())
def test_the_inbox_has_the_same_few_mailboxes_for_any_number_of_layers_and_sms(program):
    expected = {"terms 0", "terms 1", "messages"}
    expected |= {"qkv"} if program.spec.layers[0][0].qk_norm_whole else set()
    assert program.exchanges.keys() == (expected if program.ranks > 1 else set())
    shallow = replace(program.spec, layers=program.spec.layers[:1])
    assert program.exchanges == plan_unchecked(shallow, Machine(148), width=program.width).exchanges


@quick
@given(programs())
def test_the_ring_is_the_deepest_that_fits(program):
    shared = program.shared
    assert shared.slots >= MIN_SLOTS
    assert shared.total_bytes <= HOPPER.shared_bytes
    assert shared.slots == MAX_SLOTS or shared.total_bytes + SLOT_BYTES > HOPPER.shared_bytes


def test_an_impossible_machine_is_refused():
    with pytest.raises(InputError, match="at least 1 SM"):
        plan(shape(), Machine(0))
    with pytest.raises(InputError, match="width is one of"):
        plan(shape(), Machine(4), width=4)
    with pytest.raises(InputError, match="no row for a draft"):
        plan(shape(), Machine(4), speculative=True)
    with pytest.raises(DeviceError, match="no room for weight tiles in 30000 bytes"):
        plan(shape(), Machine(4, shared_bytes=30_000))


@pytest.mark.parametrize(("workers", "expected"), [(1, 8), (2, 16), (8, 16), (16, WIDTHS[-1])])
def test_the_widest_batch_is_the_widest_that_can_be_planned(workers, expected):
    spec, machine = shape(hidden=4096), Machine(workers)
    assert widest(spec, machine) == expected
    assert plan(spec, machine, width=expected, speculative=True).width == expected
    for width in WIDTHS[WIDTHS.index(expected) + 1 :]:
        with pytest.raises(DeviceError, match=f"{width} rows of this model"):
            plan(spec, machine, width=width, speculative=True)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (shape(head_dim=80), "head_dim of 64, 128, 256 or 512, not 80"),
        (shape(group=17), "up to 16 query heads for each KV head, not 17"),
        (shape(experts=(513, 2, 32)), "up to 32 of 512 experts, not 2 of 513"),
        (shape(experts=(64, 33, 32)), "up to 32 of 512 experts, not 33 of 64"),
        (shape(width=120_000), "an activation 120000 wide"),
        (spec_of((replace(GATED, rope=rope(9, 40)),)), "a multiple of 16 dimensions, not 40"),
        (spec_of((replace(GATED, qk_norm_whole=True),)), "norms all heads together only"),
        (spec_of((replace(SLIDING, qk_norm=False),)), "norms values only where"),
        (spec_of((SLIDING,), (replace(SLIDING, kv_source=0, window=9),)), "shares KV only between"),
    ],
)
def test_what_the_kernel_refuses_is_named(spec, reason):
    assert reason in kernel_refusal(spec)
    with pytest.raises((KernelError, DeviceError)):
        plan(spec, Machine(1))


def test_layers_may_differ_in_their_windows():
    assert kernel_refusal(shape(windows=(None, 128))) is None


def test_planning_imports_no_torch():
    script = "import sys, legato.plan.planner; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
