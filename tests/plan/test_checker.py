"""What the checker accepts, how fast, and what it says about each kind of fault."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plan.mutations import Mutant
from plan.shapes import shape, shapes, worker_counts

from legato.errors import KernelError
from legato.plan import planner
from legato.plan.abi import MAX_TAG, PLACE_BITS, SPAN_POSITIONS, Op, Task
from legato.plan.check.checker import check
from legato.plan.check.regimes import Regimes
from legato.plan.planner import plan, plan_unchecked
from legato.plan.program import Machine, Program


@settings(max_examples=60)
@given(shapes, worker_counts, st.booleans())
def test_the_planners_programs_are_accepted(spec, workers, keep_activations):
    program = plan_unchecked(spec, Machine(workers), keep_activations)
    assert check(program).tasks == program.queue_starts()[-1]


def test_a_narrow_model_is_accepted_on_every_count_of_sms():
    """Most workers idle in most stages, so the fewest waits order them."""
    spec = shape(hidden=32, width=32, kv_heads=1, vocab=8, windows=(None, 300))
    for workers in range(1, 149):
        assert check(plan_unchecked(spec, Machine(workers))).waits > workers


def test_layers_of_different_widths_are_accepted():
    narrow, wide = shape(width=32).layers[0], shape(width=640).layers[0]
    program = plan_unchecked(replace(shape(), layers=(narrow, wide, narrow)), Machine(30))
    assert check(program).regimes == 2 * program.splits - 1


def test_plan_checks_what_it_builds(monkeypatch):
    monkeypatch.setattr(planner, "VOTE_WORDS", 2)
    with pytest.raises(KernelError, match=r"unsafe program: SAMPLE .* `votes` .* outside"):
        plan(shape(), Machine(4))


def test_llama_8b_takes_under_two_seconds():
    config = json.loads(
        (Path(__file__).parents[2] / "benchmarks/shapes/Llama-3.1-8B/config.json").read_text()
    )
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    spec = shape(
        hidden=config["hidden_size"],
        width=config["intermediate_size"],
        kv_heads=kv_heads,
        group=heads // kv_heads,
        head_dim=config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        windows=[None] * config["num_hidden_layers"],
    )
    program = plan_unchecked(spec, Machine(132))
    started = time.process_time()  # which a busy machine's other processes do not add to
    assert check(program).tasks > 20_000
    assert time.process_time() - started < 2


@settings(max_examples=15)
@given(st.lists(st.integers(0, 1500), min_size=1, max_size=3), st.integers(1, 5))
def test_the_regimes_are_exactly_those_that_positions_reach(windows, splits):
    def at_work(position, window):
        oldest = max(0, position - window + 1) if window else 0
        spans = range(oldest // SPAN_POSITIONS, position // SPAN_POSITIONS + 1)
        return frozenset(span % splits for span in spans), spans[-1] % splits

    def claimed(regime, guards):
        active = frozenset(split for split in range(splits) if guards.active[split] >> regime & 1)
        assert guards.merged >> regime & 1 == (len(active) > 1)
        return active, [each >> regime & 1 for each in guards.holds_newest].index(1)

    regimes = Regimes(windows, splits)
    reached = {tuple(at_work(position, window) for window in windows) for position in range(8000)}
    assert reached == {
        tuple(claimed(regime, regimes.guards[window]) for window in windows)
        for regime in range(len(regimes.positions))
    }


@pytest.fixture
def mutant():
    """Two layers on 40 workers, most of which have no rows in a given stage."""
    return Mutant(plan(shape(hidden=32, width=32, kv_heads=1, vocab=8), Machine(40)))


def stage(op, layer):
    return lambda task: (task.op, task.layer) == (op, layer)


def assert_refused(program, message):
    with pytest.raises(KernelError, match=message):
        check(program)


def test_a_deadlock_names_its_cycle(mutant):
    queue, i = mutant.find(stage(Op.DOWN, 0))[0]
    queue.insert(1, queue.pop(i))
    assert_refused(
        mutant.program,
        r"deadlock: .*DOWN of layer 0 \[0:1\] on SM 0 waits for `gated` of layer 0 from GATE_UP .*; "
        r".*which is queued behind DOWN of layer 0",
    )


def test_an_idle_poller_names_the_task_that_overtakes_it(mutant):
    queue, i = mutant.find(stage(Op.GATE_UP, 0))[0]
    mutant.queues[-1].insert(-1, queue[i]._replace(count=0))
    assert_refused(
        mutant.program,
        r"OUT of layer 1 .* may overwrite `mixed` of layer 0 while GATE_UP of layer 0 on SM 39 waits for it",
    )


def test_a_post_may_not_overwrite_what_its_own_stage_still_reads(mutant):
    offsets = {name: box.offset for name, box in mutant.base.mailboxes.items()}
    mutant.edit_all(stage(Op.DOWN, 1), target=offsets["gated"])
    mutant.edit_all(stage(Op.HEAD, 2), source=offsets["gated"])
    assert_refused(
        mutant.program, r"DOWN of layer 1 .* may overwrite `gated` of layer 1 while DOWN of layer 1"
    )


def test_a_mailbox_may_be_shared_once_its_readers_are_done(mutant):
    """The proof follows the waits, and not the planner's habits."""
    offsets = {name: box.offset for name, box in mutant.base.mailboxes.items()}
    mutant.edit_all(stage(Op.DOWN, 1), target=offsets["mixed"])
    mutant.edit_all(stage(Op.HEAD, 2), source=offsets["mixed"])
    assert check(mutant.program).posts == check(mutant.base).posts


def test_a_second_vote_is_refused(mutant):
    mutant.queues[3].append(mutant.queues[3][-1])
    assert_refused(mutant.program, r"SAMPLE of layer 2 on SM 3 and SAMPLE .* both post word 12 of `votes`")


def test_residual_rows_cannot_move(mutant):
    queue, i = mutant.find(stage(Op.OUT, 1))[0]
    mutant.queues[-1].insert(-1, queue.pop(i))
    assert_refused(
        mutant.program, r"OUT of layer 1 \[0:1\] on SM 39 needs the residual rows that EMBED .* SM 0"
    )


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        (Op.OUT, {"source_tag": 1}, r"`attended` of layer 1 .* tag 2, but OUT of layer 1 .* SM 0 .* tag 1"),
        (Op.QKV, {"weights": 0}, r"QKV of layer 1 \[0:1\] on SM \d+ has weights 0, not \d+"),
        (
            Op.QKV,
            {"count": 2},
            r"QKV of layer 1 \[0:2\] on SM \d+ and QKV of layer 1 \[1:2\] .* both do block 1",
        ),
        (Op.QKV, {"first": -1}, r"QKV of layer 1 \[-1:0\] on SM \d+ reaches outside the 24 blocks"),
        (Op.MERGE, {"count": 0}, "no task does head 0 of MERGE of layer 1"),
        (Op.DOWN, {"layer": 2}, r"DOWN of layer 2 \[0:1\] on SM 0 is no part of this model"),
        (Op.DOWN, {"op": 12}, "the kernel has no op 12"),
        (Op.DOWN, {"weights": 2**31}, "does not fit 32 bits"),
    ],
)
def test_a_wrong_field_is_named(mutant, op, fields, message):
    queue, i = mutant.find(stage(op, 1))[0]
    queue[i] = queue[i]._replace(**fields)
    assert_refused(mutant.program, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tags_per_step": 2}, r"uses tag 3, and a step has 1 to 2"),
        ({"tags_per_step": MAX_TAG + 1}, "a step has from 1 to 65535 tags"),
        ({"splits": 33}, "from 1 to 32 splits"),
        ({"machine": Machine(41)}, "among 41 SMs"),
        ({"machine": Machine(40, shared_bytes=100_000)}, r"needs \d+ bytes of shared memory, and has 100000"),
        ({"spec": shape(head_dim=80)}, "head_dim of 64 or 128"),
    ],
)
def test_a_wrong_constant_is_named(mutant, fields, message):
    assert_refused(replace(mutant.base, **fields), message)


def test_a_launch_long_enough_to_wrap_a_tag_is_refused(mutant, monkeypatch):
    monkeypatch.setattr(Program, "max_steps", mutant.base.max_steps + 1)
    assert_refused(mutant.program, "a tag wraps within 21846 steps")


def test_a_queue_too_long_to_name_a_stall_is_refused(mutant):
    mutant.queues[0][:0] = [Task(Op.EMBED)] * (1 << PLACE_BITS)
    assert_refused(mutant.program, r"SM 0 has \d+ tasks")


def test_overlapping_weights_are_refused(mutant):
    matrices = mutant.base.layout.matrices
    matrices["layers.0.out"] = replace(matrices["layers.0.out"], offset=1)
    assert_refused(mutant.program, r"layers\.0\.qkv overlaps layers\.0\.out")
