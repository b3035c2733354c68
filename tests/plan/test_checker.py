"""What the checker accepts, how fast, and what it says about each kind of fault."""

import cProfile
import pstats
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plan.mutations import Mutant, recount, renumber_turns, seals
from plan.refusals import assert_refused, stage
from plan.shapes import BUILDS, benchmark_shape, programs, shape, shards, shards_of_experts

from legato.errors import KernelError
from legato.plan.abi import MAX_TAG, NONE, PLACE_BITS, SPAN_POSITIONS, Task
from legato.plan.check.cases import Cases, Splitting
from legato.plan.check.checker import check
from legato.plan.ops import attention, sample
from legato.plan.planner import plan, plan_unchecked
from legato.plan.program import Machine, Program


@pytest.mark.parametrize("specs", [shards, shards_of_experts])
@settings(max_examples=30)
@given(st.data())
def test_the_planners_programs_are_accepted(specs, data):
    program = data.draw(programs(specs))
    assert check(program).tasks == program.queue_starts()[-1]


@pytest.mark.parametrize(("width", "speculative"), BUILDS)
def test_a_narrow_model_is_accepted_on_every_count_of_sms(width, speculative):
    """Most workers idle in most stages, so the fewest waits order them."""
    spec = shape(32, 32, 1, vocab=8, windows=(None, 300, 1), experts=(3, 2, 32), dense_layers=[1])
    for workers in range(1, 149, 1 if width == 1 else 7):
        assert check(plan_unchecked(spec, Machine(workers), False, width, speculative)).waits > workers


def test_layers_of_different_widths_are_accepted():
    narrow, wide = shape(width=32).layers[0], shape(width=640).layers[0]
    program = plan_unchecked(replace(shape(), layers=(narrow, wide, narrow)), Machine(30))
    assert check(program).regimes == 2 * program.head_shapes[0].splits - 1


def test_plan_checks_what_it_builds(monkeypatch):
    monkeypatch.setattr(sample, "MESSAGE_WORDS", 2)
    with pytest.raises(KernelError, match=r"unsafe program: SAMPLE .* has `messages` outside"):
        plan(shape(), Machine(4))


def test_llama_8b_takes_under_a_hundred_calls_a_task_in_the_widest_build():
    spec = benchmark_shape("Llama-3.1-8B")
    program = plan_unchecked(spec, Machine(132), width=16, speculative=True)
    with cProfile.Profile() as profile:
        tasks = check(program).tasks
    assert tasks > 20_000
    assert pstats.Stats(profile).total_calls / tasks < 100


@settings(max_examples=15)
@given(
    st.lists(
        st.builds(
            Splitting, st.integers(0, 1500), st.integers(1, 4), st.sampled_from([64, 128, 256]), st.booleans()
        ),
        min_size=1,
        max_size=3,
    )
)
def test_the_cases_are_exactly_those_that_positions_reach(splittings):
    def at_work(position, lag, window, splits, span, lags):
        oldest = max(0, position - lag * lags - window + 1) if window else 0
        spans = range(oldest // span, position // span + 1)
        return frozenset(each % splits for each in spans[-splits:]), spans[-1] % splits

    def claimed(case, guards):
        active = frozenset(split for split, cases in enumerate(guards.active) if cases >> case & 1)
        assert guards.merged >> case & 1 == (len(active) > 1)
        return active, [each >> case & 1 for each in guards.holds_newest].index(1)

    cases, places = Cases(splittings, width=3), ((at, lag) for at in range(10_000) for lag in range(3))
    reached = {tuple(at_work(*place, *each) for each in splittings) for place in places}
    assert reached == {
        tuple(claimed(case, cases.guards[each]) for each in splittings)
        for case in range(len(cases.positions))
    }


def test_a_row_may_be_attended_in_the_slot_of_any_row_that_can_lead_its_query_tile():
    cases = Cases([whole := Splitting(0, 16, SPAN_POSITIONS)], width=8, query_tile_rows=3)
    for row in range(8):
        slots = {slot for slot in range(16) if cases.splits_of(slot, 16)[0] & cases.of_row(row)}
        assert slots == {2 * leader for leader in range(max(0, row - 2), row + 1)}
    tiled = cases.splits_of(6, 16)[0] & cases.of_row(5) & cases.guards[whole].merged
    assert cases.describe(tiled) == "in row 5 of row 3's query tile at position 256"


@pytest.fixture
def mutant():
    """Two layers on 40 workers, most of which have no rows in a given stage."""
    return Mutant(plan(shape(hidden=32, width=32, kv_heads=1, vocab=8), Machine(40)))


@pytest.fixture
def batch():
    """The same at width 8, with experts that have 16 blocks to partition when all rows select alike."""
    return Mutant(plan(shape(hidden=32, kv_heads=1, vocab=8, experts=(4, 2, 32)), Machine(40), width=8))


@pytest.fixture
def drafts():
    """Speculative, with 4 queries for a KV head. One worker has the HEAD."""
    return Mutant(plan(shape(32, 32, 1, group=4, vocab=8), Machine(40), width=8, speculative=True))


def test_a_deadlock_names_its_cycle(mutant):
    queue, i = mutant.find(stage("DOWN", 0))[0]
    queue.insert(1, queue.pop(i))
    assert_refused(
        mutant.program,
        r"deadlock: .*DOWN of layer 0 \[0:1\] on SM 0 waits for `layers.0.gate_up` from GATE_UP .*; "
        r".*which is queued behind DOWN of layer 0",
    )


def test_an_idle_poller_names_the_task_that_overtakes_it(mutant):
    queue, i = mutant.find(stage("GATE_UP", 0))[0]
    mutant.queues[-1].insert(-1, queue[i]._replace(count=0))
    assert_refused(
        mutant.program,
        r"OUT of layer 1 .* may overwrite `layers.0.out` while GATE_UP of layer 0 on SM 39 waits for it",
    )


def test_a_post_may_not_overwrite_what_its_own_stage_still_reads(mutant):
    offsets = {name: box.offset for name, box in mutant.base.mailboxes.items()}
    mutant.edit_all(stage("DOWN", 1), target=offsets["gate_up"])
    mutant.edit_all(stage("HEAD", 2), source=offsets["gate_up"])
    assert_refused(
        mutant.program, r"DOWN of layer 1 .* may overwrite `layers.1.gate_up` while DOWN of layer 1"
    )


def test_a_mailbox_may_be_shared_once_its_readers_are_done(mutant):
    """The proof follows the waits, and not the planner's habits."""
    offsets = {name: box.offset for name, box in mutant.base.mailboxes.items()}
    mutant.edit_all(stage("DOWN", 1), target=offsets["residual 1"])
    mutant.edit_all(stage("HEAD", 2), source=offsets["residual 1"])
    assert check(mutant.program).posts == check(mutant.base).posts


def test_a_second_vote_is_refused(mutant):
    mutant.queues[3].append(mutant.queues[3][-1])
    assert_refused(
        mutant.program, r"SAMPLE of layer 2 on SM 3 and SAMPLE .* both post element 3 of `messages`"
    )


def test_residual_rows_cannot_move(mutant):
    queue, i = mutant.find(stage("OUT", 1))[0]
    mutant.queues[-1].insert(-1, queue.pop(i))
    assert_refused(
        mutant.program, r"OUT of layer 1 \[0:1\] on SM 39 needs the residual rows that EMBED .* SM 0"
    )


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        (
            "OUT",
            {"source_tag": 1},
            r"`layers.1.attend` .* tag 2 .*, but OUT of layer 1 .* SM 0 .* tag 1",
        ),
        ("QKV", {"weights": 0}, r"QKV of layer 1 \[0:1\] on SM \d+ has weights 0, not \d+"),
        (
            "QKV",
            {"count": 2},
            r"QKV of layer 1 \[0:2\] on SM \d+ and QKV of layer 1 \[1:2\] .* both do block 1",
        ),
        ("QKV", {"first": -1}, r"QKV of layer 1 \[-1:0\] on SM \d+ reaches outside the 24 blocks"),
        ("MERGE", {"count": 0}, "no task does head 0 of MERGE of layer 1"),
        ("DOWN", {"stage": 99}, "the program has no stage 99"),
        ("DOWN", {"kind": 99}, "the program has no op 99"),
        ("DOWN", {"kind": 0}, r"DOWN of layer 1 \[0:1\] on SM 0 has kind 0, not 1"),
        ("DOWN", {"epilogue": 0}, "has epilogue 0, not 32"),
        ("ATTEND", {"state": 0}, "has state 0, not 1"),
        ("DOWN", {"weights": 2**31}, "does not fit 32 bits"),
        ("DOWN", {"tiles_low": 64}, r"DOWN of layer 1 \[0:1\] on SM 0 sets tiles_low"),
        ("DOWN", {"tiles_high": 1}, "sets tiles_high"),
        ("ATTEND", {"codec": 1}, "sets codec, which only its launcher may"),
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
        ({"width": 4}, r"width is one of \(1, 8, 16.*\), not 4"),
        ({"machine": Machine(40, tiles_in_flight=0)}, "no tile may be in flight"),
        ({"machine": Machine(40, slot_bytes=16_384)}, "a slot of 16384 bytes cannot hold every op's tiles"),
        ({"machine": Machine(40, slot_bytes=17_424)}, "a slot of 17424 bytes cannot hold .* aligned"),
        ({"machine": Machine(40, slot_bytes=17_408)}, r"a worker needs \d+ bytes of shared memory"),
        ({"speculative": True}, "width 1 has none"),
        ({"machine": Machine(41)}, "among 41 SMs"),
        ({"machine": Machine(40, shared_bytes=100_000)}, r"needs \d+ bytes of shared memory, and has 100000"),
    ],
)
def test_a_wrong_constant_is_named(mutant, fields, message):
    assert_refused(replace(mutant.base, **fields), message)


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        (
            "OUT",
            {"signal": NONE},
            r"no signal covers what OUT of layer 1 \[0:1\] on SM 0 writes of `layers.1.out`",
        ),
        (
            "OUT",
            {"signal": 0},
            r"OUT of layer 1 .* signals word 0, but .* counts `layers.1.out` at word",
        ),
        ("QKV", {"signal": 0}, r"QKV of layer 1 .* signals, and writes no value that has a counter"),
        ("ROUTER", {"arrivals": 3}, r"ROUTER .* waits for 3 signals .* but `layers.1.out` has 4"),
        ("QKV", {"pitch": 8}, r"`layers.1.qkv` at word \d+ with tag 2 and pitch 192, but .* pitch 8"),
        (
            "EXPERT_GATE_UP",
            {"count": 15},
            r"EXPERT_GATE_UP of layer 1 .* counts 15 parts, and there are 16",
        ),
        ("EXPERT_GATE_UP", {"first": 1}, "no task does turn 0 of EXPERT_GATE_UP of layer 1"),
        ("MERGE", {"count": 0}, "no task does head 0 of MERGE of layer 1"),
    ],
)
def test_a_wrong_field_of_a_batch_is_named(batch, op, fields, message):
    queue, i = batch.find(stage(op, 1))[0]
    queue[i] = queue[i]._replace(**fields)
    assert_refused(batch.program, message)


def test_a_signal_covers_only_what_its_worker_wrote_before(batch):
    queue, i = next((q, i) for q, i in batch.find(stage("MERGE", 1)) if q[i - 1].op == "ATTEND")
    queue[i - 1 : i + 1] = queue[i - 1]._replace(signal=queue[i].signal), queue[i]._replace(signal=NONE)
    assert_refused(batch.program, r"no signal covers what MERGE of layer 1 .* writes of `layers.1.attend`")


def test_layers_cannot_share_a_counter(batch):
    batch.redirect(*(batch.base.mailboxes[f"layers.{layer}.attend.counter"].offset for layer in (1, 0)))
    assert_refused(batch.program, "the counter of `layers.0.attend` and the counter of `layers.1.attend`")


def test_a_mailbox_must_hold_every_row(batch):
    boxes = batch.base.mailboxes
    batch.redirect(boxes["router"].offset, boxes["qkv"].offset + boxes["qkv"].words - 16)
    assert_refused(batch.program, r"have `layers.0.qkv` and `layers.0.router` both at word")


def test_an_expert_task_needs_the_routing_of_its_layer(batch):
    queue, i = batch.find(stage("ROUTE", 1))[0]
    renumber_turns(batch, *queue.pop(i).place)
    assert_refused(batch.program, r"EXPERT_\w+ of layer 1 .* needs the routing .* that of ROUTE of layer 0")


def test_a_routing_that_no_tile_follows_is_refused(batch):
    queue, i = batch.find(stage("ROUTE", 0))[0]
    batch.insert(batch.queues[-1], queue[i])
    renumber_turns(batch, "ROUTE", 0)
    assert_refused(batch.program, r"no expert task follows ROUTE of layer 0 .* on SM 39")


def test_a_part_that_some_routing_leaves_empty_is_refused(batch):
    for op in ("ROUTE", "EXPERT_GATE_UP"):
        queue, i = batch.find(stage(op, 0))[0]
        batch.insert(batch.queues[-1], task := queue[i])
        renumber_turns(batch, op, 0)
    recount(batch, task.signal, 1)
    assert_refused(batch.program, r"EXPERT_GATE_UP of layer 0 .* may get no block")


def test_sample_must_have_its_own_workers_logits(mutant):
    head, other = mutant.find(stage("HEAD", 2))[0][0], mutant.queues[-1]
    head[-1], other[-1] = other[-1], head[-1]
    assert_refused(mutant.program, r"SAMPLE of layer 2 .* does not have the blocks of that SM's one HEAD")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"counter": NONE, "arrivals": 0},
            r"SAMPLE of layer 2 on SM \d+ waits for word -1, which is no counter",
        ),
        ({"arrivals": 3}, r"SAMPLE of layer 2 on SM \d+ waits for 3 signals at word \d+, which has 4"),
        ({"arrivals": 5}, "waits for 5 signals"),
    ],
)
def test_a_wrong_wait_for_the_steps_kv_is_named(drafts, fields, message):
    drafts.edit_all(seals, **fields)
    assert_refused(drafts.program, message)


def test_any_counter_after_the_last_attend_hands_its_kv_over_but_tagged_words_do_not(drafts):
    def sealed_like(op):
        queue, i = drafts.find(stage(op, 1))[0]
        drafts.edit_all(seals, counter=queue[i].counter, arrivals=queue[i].arrivals)
        return drafts.program

    for op in ("OUT", "GATE_UP", "DOWN"):
        assert check(sealed_like(op)).tasks == drafts.base.queue_starts()[-1]
    assert_refused(
        sealed_like("QKV"), r"no chain of counters shows SAMPLE .* the KV that ATTEND of layer 1 .* appends"
    )


def test_speculation_needs_shared_memory_for_its_heads(drafts):
    plain = plan_unchecked(drafts.base.spec, drafts.base.machine, width=8)
    assert_refused(replace(drafts.base, shared=plain.shared), r"a worker needs \d+ bytes of shared memory")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (0, "from 1 to 8 rows, not 0"),
        (9, "from 1 to 8 rows, not 9"),
        (5, "needs 20 rows of an mma, and has 16"),
    ],
)
def test_a_query_tile_that_attention_cannot_take_is_refused(drafts, rows, message):
    assert_refused(replace(drafts.program, query_tile_rows=rows), message)


def test_more_splits_than_merge_can_join_are_refused(mutant, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 16)
    assert_refused(mutant.program, "from 1 to 16 splits, not 32")


def test_more_sms_than_sample_can_hear_are_refused():
    assert_refused(plan_unchecked(shape(), Machine(481)), "SAMPLE hears up to 480 SMs, not 481")


def test_a_launch_long_enough_to_wrap_a_tag_is_refused(mutant, monkeypatch):
    monkeypatch.setattr(Program, "max_steps", mutant.base.max_steps + 1)
    assert_refused(mutant.program, "a tag wraps within 21846 steps")


def test_a_queue_too_long_to_name_a_stall_is_refused(mutant):
    mutant.queues[0][:0] = [Task(0, 0)] * (1 << PLACE_BITS)
    assert_refused(mutant.program, r"SM 0 has \d+ tasks")


def test_matrices_cannot_share_an_index(mutant, monkeypatch):
    matrices = mutant.base.layout.matrices
    monkeypatch.setitem(matrices, "layers.0.out", replace(matrices["layers.0.out"], index=0))
    assert_refused(mutant.program, r"layers\.0\.out has the index of another matrix")


def test_overlapping_vectors_are_refused(mutant, monkeypatch):
    vectors = mutant.base.layout.vectors
    monkeypatch.setitem(vectors, "layers.0.mlp_norm", replace(vectors["layers.0.mlp_norm"], offset=4))
    assert_refused(mutant.program, r"layers\.0\.mixer_norm overlaps layers\.0\.mlp_norm")
