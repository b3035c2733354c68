"""Programs with a trained draft: those that the checker accepts, and what it says of faults in them."""

from dataclasses import replace

import pytest
from draft_models import BLOCK_LAYER, DRAFTED, OWN, TARGET, with_assistant, with_block, with_dflash2
from mixed_layers import EXPERTS, MLP
from plan.mutations import Mutant
from plan.refusals import assert_refused

from legato.plan.abi import NONE
from legato.plan.check.checker import check
from legato.plan.limits import kernel_refusal
from legato.plan.planner import plan, plan_unchecked
from legato.plan.program import Machine

BUILDS = [(1, 8, True), (2, 1, False), (7, 8, False), (40, 16, True), (132, 1, False)]


@pytest.mark.parametrize("name", DRAFTED)
def test_every_kind_is_accepted_and_only_speculation_has_the_passes(name):
    spec = DRAFTED[name]
    assert kernel_refusal(spec) is None
    for workers, width, speculative in BUILDS:
        program = plan_unchecked(spec, Machine(workers), False, width, speculative)
        assert check(program).tasks == program.queue_starts()[-1]
        assert program.sections == [None, *range(1 + speculative * len(program.graph.passes))]


def test_an_sm_with_no_logits_may_start_a_pass_from_the_last_ones_stream():
    """It learns only from the votes that the earlier passes have left their mailboxes."""
    program = plan_unchecked(DRAFTED["assistant"], Machine(132), False, 8, True)
    labels = [{program.stages[task.stage].label for task in queue} for queue in program.queues]
    assert any("POST_PROJECTION" in own and "HEAD" not in own for own in labels)
    assert check(program).tasks == program.queue_starts()[-1]


def test_a_queue_can_end_after_any_pass():
    program = plan(DRAFTED["eagle3-normed"], Machine(5), width=8, speculative=True)
    tasks = [task for queue in program.queues for task in queue]
    for passes in range(4):
        last = {program.stages[tasks[end - 1].stage] for end in program.queue_ends(passes)}
        assert [(stage.label, stage.node.section) for stage in last] == [("ADVANCE", passes)]


def with_draft_model(**changes):
    spec = with_block()
    return replace(spec, draft=replace(spec.draft, model=replace(spec.draft.model, **changes)))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (with_block(drafts=16), "from 1 to 15 drafts in a pass, not 16"),
        (with_block(replace(TARGET, hidden=72)), "a multiple of 32 wide, not 72"),
        (with_block(layers=((replace(OWN, causal=False, sinks=True), MLP),)), "only in plain attention"),
        (with_block(layers=((replace(OWN, causal=False, window=7), MLP),)), "whole block, not one of 7"),
        (with_dflash2(conv=(2, 3)), "in groups of an even size"),
        (with_dflash2(conv=(3, 32)), "a multiple of 8 factors, not 18"),
        (with_assistant(clusters=4096), "up to 2048 clusters, not 4096"),
        (with_block(layers=((BLOCK_LAYER[0], EXPERTS),)), "experts only for a target that has them"),
        (with_draft_model(norm_offset=1.0), "norm_offset in a draft: 0.0, not 1.0"),
        (with_draft_model(branch_norms=True), "after its branches only for a target that has them"),
    ],
)
def test_a_draft_that_the_kernel_cannot_run_is_refused_with_the_reason(spec, reason):
    assert reason in kernel_refusal(spec)


@pytest.fixture
def mutant():
    return Mutant(plan(DRAFTED["mtp-dense"], Machine(40), width=8, speculative=True))


def of(mutant, label, section):
    return lambda task: (task.op, mutant.base.stages[task.stage].node.section) == (label, section)


def test_a_tap_may_not_share_its_mailbox(mutant):
    """The draft's own stream would overwrite it before the first pass has read it."""
    boxes = mutant.base.mailboxes
    mutant.redirect(boxes["layers.2.down"].offset, boxes["residual 1"].offset)
    assert_refused(mutant.program, r"may overwrite `layers.2.down` while FC_INPUT_1 .* the draft's")


def test_the_context_must_be_cached_before_its_worker_arrives(mutant):
    queue, index = mutant.find(of(mutant, "STORE_KV", 0))[0]
    queue[index : index + 2] = queue[index + 1], queue[index]
    assert_refused(mutant.program, "no ARRIVE comes just before ADVANCE of layer 3 in the draft's context")


def test_the_context_ends_only_once_all_have_arrived(mutant):
    mutant.edit_all(of(mutant, "ADVANCE", 0), arrivals=39)
    assert_refused(mutant.program, "ADVANCE .* waits for 39 signals .* but `arrivals` has 40")


def test_a_worker_may_not_run_ahead_into_the_next_pass(mutant):
    queue, index = mutant.find(of(mutant, "ADVANCE", 1))[0]
    queue[index : index + 2] = queue[index + 1], queue[index]
    assert_refused(mutant.program, "the queue of SM 0 does not take the sections in order")


def test_a_worker_with_no_logits_must_see_a_passs_kv_before_the_next(mutant):
    first = next(queue[index] for queue, index in mutant.find(of(mutant, "FC", 1)))
    mutant.edit_all(of(mutant, "SAMPLE", 1), counter=first.counter, arrivals=first.arrivals)
    assert_refused(mutant.program, "no chain of counters shows ADVANCE .* pass 1 .* the KV that ATTEND")


def test_a_vote_may_not_await_a_later_passs_counter(mutant):
    later = next(queue[index] for queue, index in mutant.find(of(mutant, "HEAD", 2)))
    assert later.counter != NONE
    mutant.edit_all(of(mutant, "SAMPLE", 1), counter=later.counter)
    assert_refused(mutant.program, "SAMPLE .* pass 1 .* which is no counter")
