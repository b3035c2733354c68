"""Which prompts are prefilled when: shared passes, fairness, priorities, and replies in idle time."""

import random
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from engine.rig import BUDGET, CONTEXT, Rig
from speculating import costs_of
from toy_text import ScriptedBackend, scripted_reply

from legato import DeviceError, ErrorEvent, FinishEvent, InputError, PromptEvent, SamplingParams
from legato.engine.sequence import Sequence
from legato.engine.spec_decode.draft_model import DraftModelDecoder
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy


@pytest.fixture(scope="module")
def rig(scripted):
    requests = scripted(max_model_len=4 * CONTEXT)[0]._requests
    return lambda **options: Rig(requests, **options)


def test_a_launch_is_queued_behind_the_last_pass_of_a_turn(rig):
    run = rig()
    groups = [run.add([5] * 9, 30), run.add([6] * 9, 30)]
    run.step()
    groups.append(run.add([7] * 200, 5))  # two chunks, since others decode
    run.finish()
    assert run.backend.followed == [2, 0, 1]
    assert all(map(run.is_whole, groups))


@pytest.mark.parametrize(
    ("params", "followed"),
    [({"max_tokens": 1}, []), ({"max_tokens": 9, "bad_words": ["Hello world the"]}, [2])],
    ids=["done", "masked"],
)
def test_a_launch_follows_first_tokens_if_all_their_replies_go_on(rig, params, followed):
    run = rig()
    groups = [run.add([5] * 9, 9), run.add([6] * 9, **params)]
    run.finish()
    assert run.backend.followed == followed
    assert all(map(run.is_whole, groups))


def test_a_first_token_that_ends_its_reply_is_reported_at_once_and_stops_the_launch(rig):
    run, heard = rig(), []
    stop = scripted_reply([6] * 9, 1)
    other, ended = run.add([5] * 9, 9), run.add([6] * 9, 9, stop_token_ids=stop)
    usual = run.backend.next_token
    run.backend.next_token = lambda history: heard.append(len(run.of(ended, FinishEvent))) or usual(history)
    run.step(hurry=False)
    assert (run.backend.followed, heard) == ([2], [0, 0, 1, 1])
    assert (run.tokens(ended), len(run.tokens(other)), len(run.scheduler.running)) == (stop, 2, 1)
    run.finish()
    assert run.is_whole(other)


def test_the_launch_behind_a_head_takes_one_of_its_tokens(rig):
    """Any other would run beside the head, whose tables it shares."""
    run = rig(max_rows=1)
    paused = run.add([5] * 9, 9)
    run.scheduler._prefill_some(lambda: False)
    run.scheduler._finish_prefill()
    run.scheduler.reset_cache()  # with one token, it needs neither a sample nor a replay
    new = run.add([6] * 9, 9)
    run.finish()
    assert (run.backend.passes, run.backend.followed) == ([[9], [9, 9]], [1])
    assert run.is_whole(paused)
    assert run.is_whole(new)


def finishing_order(run, groups):
    order = []
    while run.scheduler.busy:
        run.step()
        order += [index for index, group in enumerate(groups) if group.done and index not in order]
    return order


def test_short_prompts_share_a_pass_that_gives_each_its_first_token(rig):
    run = rig()
    groups = [run.add([token] * 16, 1) for token in range(5, 69)]
    run.finish()
    assert (run.backend.passes, run.backend.launches) == ([[16] * 64], [])
    assert all(map(run.is_whole, groups))


def test_a_prompt_of_a_fraction_of_a_pass_is_not_worth_passing(rig):
    run = rig()
    run.add([5] * 400, 1)
    run.add([6] * 20, 1)
    run.finish()
    assert run.backend.passes == [[400, 20]]


def test_a_middling_prompt_is_cut_only_for_running_replies(rig, monkeypatch):
    monkeypatch.setattr("engine.rig.BUDGET", replace(BUDGET, uncut=2000))
    run = rig()
    run.add([5] * 2000, 50)
    run.step()
    run.add([6] * 2000, 1)
    run.step()
    assert run.backend.passes == [[2000], [128]]


def test_a_middling_prompt_is_cut_for_a_while_after_callers_have_met(rig, monkeypatch):
    monkeypatch.setattr("engine.rig.BUDGET", replace(BUDGET, uncut=1100))
    run = rig()
    run.add([5], 1)
    run.add([6], 1)
    for token in range(7, 23):
        run.finish()
        run.add([token] * 1100, 1)
    run.finish()
    assert run.backend.passes[1:] == [[1024], [76]] * 15 + [[1100]]


def test_a_short_prompt_passes_the_last_chunk_of_a_long_one_too(rig):
    run = rig()
    run.add([9] * 1500, 1)
    run.step()
    run.add([5] * 32, 1)
    run.finish()
    assert run.backend.passes == [[1024], [32], [476]]


def test_a_long_prompt_is_checked_as_a_short_one_is(rig):
    requests, plain = rig()._requests, [9, 0, 1] * 700
    for last in (True, 1.0, -1, 1003, 2**40, "1", None):
        with pytest.raises(InputError, match="the prompt"):
            requests.from_prompt({"prompt_token_ids": [*plain, last]}, None)
    for last in (7, np.int64(7)):
        request = requests.from_prompt({"prompt_token_ids": [*plain, last]}, None)
        assert request.prompt_token_ids == [*plain, 7] == request.packed_prompt.tolist()
        assert type(request.prompt_token_ids[-1]) is int


def test_a_pass_keeps_to_the_budget_and_is_filled_up_in_whole_pages(rig):
    run = rig()
    groups = [run.add([token] * 600, 1) for token in range(5, 9)]
    run.finish()
    assert run.backend.passes == [[600, 384], [216, 600, 128], [472]]
    assert all(map(run.is_whole, groups))


def test_a_shared_prefix_is_computed_once_and_holds_up_nobody_else(rig):
    run = rig()
    groups = [run.add([9] * 200 + [token] * 10, 1) for token in (5, 6, 7)] + [run.add([8] * 100, 1)]
    run.finish()
    assert run.backend.passes == [[210, 100], [18, 18]]
    assert [group.cached_tokens for group in groups] == [0, 192, 192, 0]


def test_prompts_that_agree_only_in_a_later_page_do_not_wait_for_one_another(rig):
    run = rig()
    run.add([5] + [9] * 3000, 1)
    run.step()
    run.add([6] + [9] * 1200, 1)
    run.step()
    assert len(run.scheduler.running) == 2


def test_the_scores_of_a_prompt_precede_the_tokens_of_every_choice(rig):
    run = rig()
    run.add([9] * 2000, 1)
    run.finish()
    group = run.add([9] * 2000, 1, n=2, prompt_logprobs=0)
    run.finish()
    assert isinstance(run.events[group][0], PromptEvent)


def test_a_short_prompt_passes_a_long_one_in_a_pass_of_its_own(rig):
    run = rig()
    long = run.add([9] * 4000, 1)
    run.step()
    short = run.add([5] * 32, 1)
    run.step()
    assert run.backend.passes == [[1024], [32]]
    assert run.is_whole(short)
    run.finish()
    assert run.is_whole(long)


def test_a_short_prompt_does_not_wait_for_its_prefix_behind_two_long_ones(rig):
    run = rig()
    run.add([8] * 4000, 1)
    run.add([9] * 4000, 1)
    run.step()
    short = [run.add([9] * 100 + [token], 1) for token in (5, 6)]
    run.step()
    run.step()
    assert run.backend.passes[:3] == [[1024], [101], [37]]
    assert all(map(run.is_whole, short))


def test_a_reply_that_ends_does_not_search_the_queue(rig, monkeypatch):
    run, looks = rig(max_num_seqs=1), []
    groups = [run.add([5], 2) for _ in range(300)]
    active = Sequence.active.fget
    monkeypatch.setattr(Sequence, "active", property(lambda seq: looks.append(seq) or active(seq)))
    run.finish()
    assert all(map(run.is_whole, groups))
    assert len(looks) < 20 * len(groups)


def test_a_long_prompt_gets_its_turns_however_many_short_ones_come(rig):
    run = rig()
    long = run.add([9] * 4000, 1)
    for token in range(5, 205):
        run.add([token] * 100, 1)
    while not long.done:
        run.step()
    assert sum(map(sum, run.backend.passes)) <= 3 * 4000


def test_a_lower_priority_starts_first_and_equal_ones_in_order(rig):
    run = rig(max_num_seqs=1)
    groups = [run.add([5], 3, priority) for priority in (0, 7, -2, 0, -2)]
    assert finishing_order(run, groups) == [2, 4, 0, 3, 1]


def test_a_lower_priority_takes_over_prefill_and_is_not_passed(rig):
    run = rig()
    groups = [run.add([5] * 3000, 1)]
    run.step()
    groups += [run.add([6] * 3072, 1, priority=-1), run.add([7] * 10, 1)]
    assert finishing_order(run, groups) == [1, 2, 0]


def test_the_highest_priority_is_preempted_though_it_is_the_oldest(rig):
    run = rig(pages=4)
    old = run.add([5], 250, priority=1)
    run.step()
    young = run.add([6], 250)
    assert finishing_order(run, [old, young]) == [1, 0]
    assert all(map(run.is_whole, (old, young)))
    assert [tokens[0] for tokens in run.backend.replays] == run.tokens(old)[:1]


def test_priorities_trade_a_callers_own_places_and_move_no_other(rig):
    rng = random.Random(0)
    for _ in range(20):
        run, asked = rig(max_num_seqs=1), [(rng.choice("abc"), rng.randint(-3, 3)) for _ in range(12)]
        groups = [run.add([5], 2, priority, caller) for caller, priority in asked]
        own = {name: iter(sorted((p, at) for at, (c, p) in enumerate(asked) if c == name)) for name in "abc"}
        assert finishing_order(run, groups) == [next(own[caller])[1] for caller, _ in asked]


@pytest.mark.parametrize(
    ("options", "prompt", "reply"),
    [({"max_num_seqs": 1}, 1, 3), ({}, 1500, 1), ({"pages": 4}, 1, 200)],
    ids=["in the queue", "in prefill", "in preemption"],
)
def test_ever_more_urgent_requests_starve_no_other_caller(rig, options, prompt, reply):
    run = rig(enable_prefix_caching=False, **options)
    groups = [run.add([5] * prompt, reply, 9, "a"), other := run.add([6] * prompt, reply, 99, "b")]
    for urgency in range(30):
        groups.append(run.add([7] * prompt, reply, -urgency, "a"))
        run.step(hurry=False)
    assert other.done
    run.finish()
    assert all(map(run.is_whole, groups))


def test_the_python_api_takes_priorities(scripted):
    llm, backend = scripted(options={"max_num_seqs": 1})
    prompts = [{"prompt_token_ids": [token]} for token in (5, 6, 7)]
    llm.generate(prompts, SamplingParams(max_tokens=1), priority=[3, 1, 2], use_tqdm=False)
    assert backend.prefills == [[6], [7], [5]]
    with pytest.raises(InputError, match="3 prompts and 2 priorities"):
        llm.generate(prompts, priority=[1, 2])
    with pytest.raises(InputError, match="priority must be an integer, not 'high'"):
        llm.stream(prompts[0], priority="high")


def test_a_prompt_that_finds_no_memory_does_not_fail_those_in_its_pass(rig):
    run = rig()

    def prefill_batch(inputs, usual=run.backend.prefill_batch):
        if any(len(each.token_ids) > 100 for each in inputs):
            raise DeviceError("out of memory")
        return usual(inputs)

    run.backend.prefill_batch = prefill_batch
    small, large, other = (run.add([length] * length, 3) for length in (80, 200, 70))
    run.finish()
    assert [len(run.of(group, ErrorEvent)) for group in (small, large, other)] == [0, 1, 0]
    assert all(map(run.is_whole, (small, other)))


def next_turn(run, group):
    """How many of its tokens are cached."""
    turn = run.add(group.request.prompt_token_ids + run.tokens(group) + [7], 1)
    run.finish()
    assert run.is_whole(turn)
    return run.of(turn, FinishEvent)[0].usage.cached_tokens


@pytest.mark.parametrize(("passes", "cached"), [(0, 64), (2, 320), (9, 576)])
def test_a_reply_is_cached_as_far_as_the_idle_engine_has_prefilled_it(rig, passes, cached):
    run = rig()
    group = run.add([9] * 100, 500)
    run.finish()
    run.backend.passes.clear()
    run.idle(lambda: len(run.backend.passes) == passes)
    assert run.backend.passes == [[128]] * min(passes, 4)
    assert next_turn(run, group) == cached


def test_a_pass_that_was_given_up_caches_nothing_and_is_run_again(rig):
    run = rig()
    group = run.add([9] * 100, 100)
    run.finish()
    run.backend.prefill_batch = Mock(return_value=[])
    run.idle()
    del run.backend.prefill_batch
    assert run.scheduler.cache.kv.match([9] * 100 + run.tokens(group), "").computed == 64
    run.idle()
    assert next_turn(run, group) == 192


def test_a_reply_whose_prompt_was_evicted_is_left_alone(rig):
    run = rig(pages=6)
    for token in (5, 6):
        run.add([token] * 200, 100)
        run.finish()
    run.backend.prefills.clear()
    run.idle()
    assert [tokens[0] for tokens in run.backend.prefills] == [6]


def test_the_draft_model_reads_a_finished_reply_too(rig):
    draft = ScriptedBackend()

    def decoder(backend, cache):
        policy = DraftLengthPolicy(costs_of("Qwen3-8B"), costs_of("Qwen3-0.6B"))
        return DraftModelDecoder(backend, Drafter(draft, cache, 1003, 512), 7, policy, BUDGET)

    run = rig(max_rows=16, decoder=decoder)
    group = run.add([9] * 130, 200)
    run.finish()
    draft.prefills.clear()
    run.idle()
    assert [token for tokens in draft.prefills for token in tokens] == [9, 9, *run.tokens(group)[:190]]


def test_the_engines_thread_prefills_a_reply_by_itself(scripted):
    llm, backend = scripted()
    usual = backend.prefill_batch

    def hold_if_unasked(inputs, should_stop=None):
        if should_stop:
            backend.gate.clear()
        return usual(inputs)

    backend.prefill_batch = hold_if_unasked
    (first,) = llm.generate({"prompt_token_ids": [9] * 10}, SamplingParams(max_tokens=100))
    assert backend.held.wait(30)
    backend.gate.set()
    (second,) = llm.generate({"prompt_token_ids": [9] * 10 + first.outputs[0].token_ids})
    assert second.num_cached_tokens == 64
