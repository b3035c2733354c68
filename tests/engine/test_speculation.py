"""The scheduler with each kind of speculation, on backends that check their KV."""

import random
from itertools import repeat
from types import SimpleNamespace

import pytest
from engine.rig import BUDGET, CONTEXT, Rig
from speculating import costs_of
from toy_text import ScriptedBackend, scripted_token

from legato import ErrorEvent, FinishEvent, KernelError, TokenEvent
from legato.backends.protocol import Lookup, not_finite
from legato.engine.decoder import Limits
from legato.engine.spec_decode.draft_model import DraftModelDecoder
from legato.engine.spec_decode.drafter import Drafter
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.ngram import NgramDecoder

PHRASE = list(range(300, 320))


def repetitive(history):
    """Stretches of noise and of copying, which any wrong token of the history would upset."""
    copying = len(history) > 5 and len(history) // 40 % 3 and hash(tuple(history)) % 12
    return history[-5] if copying else scripted_token(history)


def mostly(next_token):
    return lambda history: next_token(history) if hash((0, *history)) % 5 else 4


class DraftBackend(ScriptedBackend):
    """Whenever it runs, its KV must be the target's."""

    def __init__(self, target):
        super().__init__()
        self._target = target

    def _prefill(self, row, *rest):
        assert self.text_before(row) == self._target.text_before(row)
        return super()._prefill(row, *rest)

    def decode_batch(self, seqs, *limits):
        assert all(self.text_before(each.row) == self._target.text_before(each.row) for each in seqs)
        return super().decode_batch(seqs, *limits)


@pytest.fixture(scope="module")
def requests(scripted):
    return scripted(max_model_len=CONTEXT)[0]._requests


@pytest.fixture(scope="module")
def ngram(requests):
    def build(shape="Qwen3-8B", drafts=7, **options):
        def decoder(backend, cache):
            return NgramDecoder(backend, Lookup(drafts, 1, 16), costs_of(shape))

        return Rig(requests, decoder=decoder, **{"max_rows": 16, **options})

    return build


@pytest.fixture(scope="module")
def drafted(requests):
    def build(guess=scripted_token, drafts=7, context=CONTEXT, **options):
        def decoder(backend, cache):
            drafter = Drafter(DraftBackend(backend), cache, 1003, context)
            policy = DraftLengthPolicy(costs_of("Qwen3-8B"), costs_of("Qwen3-0.6B"))
            return DraftModelDecoder(backend, drafter, drafts, policy, BUDGET)

        run = Rig(requests, decoder=decoder, **{"max_rows": 16, **options})
        run.draft = run.scheduler.decoder._drafter.backend
        run.draft.next_token = guess
        return run

    return build


def recite(run, prompt, reply, **params):
    """Run a request whose reply is `reply`, however it is decoded."""
    text = prompt + reply
    run.backend.next_token = lambda history: text[len(history)]
    group = run.add(prompt, len(reply), **params)
    run.finish()
    assert run.tokens(group) == reply
    return group


def passes(run):
    return [outputs for _, launch in run.backend.speculations for outputs in launch]


def plain_steps(run):
    return run.scheduler.totals.generated_tokens - sum(len(outputs[0].samples) for outputs in passes(run))


def ending(run, group, choice):
    (finish,) = (event for event in run.of(group, FinishEvent) if event.choice == choice)
    return [event for event in run.of(group, TokenEvent) if event.choice == choice], finish[:3]


@pytest.mark.parametrize("method", ["ngram", "draft model"])
@pytest.mark.parametrize("seed", range(12))
def test_speculation_changes_no_reply_and_leaks_no_page(requests, ngram, drafted, method, seed):
    rng = random.Random(seed)
    options = {
        "pages": rng.randint(6, 14),
        "max_rows": rng.choice((8, 16)),
        "max_num_seqs": rng.choice((1, 3, 64)),
        "enable_prefix_caching": rng.random() < 0.8,
        "drafts": rng.choice((1, 3, 7, 15)),
    }
    if method == "ngram":
        run = ngram(rng.choice(("Qwen3-8B", "Llama-3.2-1B", "OLMoE-1B-7B")), **options)
    else:
        run = drafted(mostly(repetitive), context=rng.choice((150, CONTEXT)), **options)
    plain = Rig(requests)
    run.backend.next_token = plain.backend.next_token = repetitive
    twins, cancelled = {}, set()

    def add(prompt, max_tokens, **params):
        twins[run.add(prompt, max_tokens, **params)] = plain.add(prompt, max_tokens, **params)

    add([5], 140)
    run.finish()
    for _ in range(100):
        move, earlier = rng.random(), rng.choice(list(twins))
        if move < 0.1:
            history = earlier.request.prompt_token_ids + run.tokens(earlier) + [rng.randint(5, 6)] * 200
            stops = [rng.randint(4, 90) for _ in range(4)]
            add(
                history[: rng.choice((1, 45, 63, 64, 65, 129, 200))],
                rng.choice((1, 3, 64, 120, 120)),
                n=rng.randint(1, 3),
                logprobs=rng.choice((None, 1)),
                stop_token_ids=stops[:2],
                stop=[requests._tokenizer.token_text(token) for token in stops[2:]],
                min_tokens=1,
            )
        elif move < 0.12 and not earlier.done:
            cancelled.add(earlier)
            run.cancel(earlier)
        elif move < 0.14:
            run.scheduler.reset_cache()
        elif run.scheduler.busy:
            run.step(hurry=rng.random() < 0.5)
    run.finish()
    plain.finish()
    for group in twins.keys() - cancelled:
        for choice in range(group.request.params.n):
            assert ending(run, group, choice) == ending(plain, twins[group], choice)
    totals = run.scheduler.totals
    assert 0 < totals.accepted_tokens <= totals.drafted_tokens
    assert totals.generated_tokens == sum(len(run.of(group, TokenEvent)) for group in twins)


@pytest.mark.parametrize("shape", ["Qwen3-8B", "Llama-3.2-1B"])
def test_a_copied_phrase_gains_and_then_plain_decoding_returns(ngram, shape):
    run = ngram(shape)
    recite(run, [*PHRASE, 5], [*range(400, 430), *PHRASE, *range(500, 600)])
    assert [drafting.drafts for drafting, _ in run.backend.speculations] == [7]
    assert plain_steps(run) + len(passes(run)) <= 150 - 12
    assert len(passes(run)) < 45
    assert len(run.backend.launches) == 2


@pytest.mark.parametrize("shape", ["Qwen3-8B", "Llama-3.2-1B", "Qwen3-30B-A3B"])
@pytest.mark.parametrize("lucky_streak", [0, 1, 2, 3, 4])
def test_drafts_that_keep_failing_cost_under_three_percent(ngram, shape, lucky_streak):
    """Every token has a match, and the next refutes it, but for a streak that ends as soon as it tempts."""
    rng, text = random.Random(0), list(range(300, 400))
    follower = {token: token + 1 for token in text}
    for index in range(900):
        lucky = index % 60 < lucky_streak and text[-1] in follower
        others = [token for token in range(300, 399) if token != follower.get(text[-1])]
        text.append(follower[text[-1]] if lucky else rng.choice(others))
        follower[text[-2]] = text[-1]
    run, costs = ngram(shape), costs_of(shape)
    recite(run, text[:100], text[100:])
    spent = plain_steps(run) * costs.step(1, 500) + len(run.backend.launches) * costs.launch()
    for lookup, launch in run.backend.speculations:
        spent += costs.launch(500) + sum(
            costs.check(1, 500, lookup.drafts, outputs[0].drafted) for outputs in launch
        )
    assert spent < 1.03 * 900 * costs.step(1, 500)


@pytest.mark.parametrize(("shape", "streak", "depth"), [("Qwen3-30B-A3B", 1, 1), ("Qwen3-8B", 500, 15)])
def test_the_depth_settles_where_it_pays_most(ngram, shape, streak, depth):
    prompt, run = list(range(300, 900)), ngram(shape, drafts=15)
    pieces = [prompt[at : at + streak + 1] for at in range(0, 400, streak + 1)]
    recite(run, prompt, [token for piece in reversed(pieces) for token in piece][:400])
    busiest, launch = max(run.backend.speculations, key=lambda each: len(each[1]))
    assert (busiest.drafts, len(launch) > 10) == (depth, True)
    assert len(run.backend.speculations) <= 4


@pytest.mark.parametrize(("seqs", "depth"), [(1, 7), (2, 7), (3, 4), (8, 1), (9, None)])
def test_a_fuller_batch_has_fewer_drafts(ngram, seqs, depth):
    run = ngram()
    run.backend.next_token = lambda history: history[-3]
    run.add([5, 6, 7], 100, n=seqs)
    run.finish()
    assert max((drafting.drafts for drafting, _ in run.backend.speculations), default=None) == depth


def test_drafts_after_a_stop_string_are_not_counted_as_accepted(drafted, requests):
    (stop,) = requests._tokenizer.encode("x", add_special_tokens=False)
    text = [5, 6, 7, 8, stop, *range(10, 40)]
    run = drafted(lambda history: text[len(history)])
    run.backend.next_token = run.draft.next_token
    group = run.add([5], 30, stop="x")
    run.finish()
    assert run.tokens(group) == text[1:5]
    assert run.of(group, FinishEvent)[0].acceptance == (7, 3, 1)
    assert (run.scheduler.totals.drafted_tokens, run.scheduler.totals.accepted_tokens) == (7, 3)


def test_a_fault_behind_accepted_drafts_ends_the_request_after_them(drafted):
    run = drafted()
    run.backend.next_token = lambda ids: not_finite(3) if len(ids) == 5 else scripted_token(ids)
    group = run.add([5], 50)
    run.finish()
    assert [type(event) for event in run.events[group]] == [TokenEvent] * 4 + [ErrorEvent]


def test_a_perfect_draft_prefills_once_and_shares_the_prefix_cache(drafted):
    run = drafted()
    first = run.add([9] * 100, 100)
    run.finish()
    assert run.of(first, FinishEvent)[0].acceptance.rate == 1
    assert (plain_steps(run), len(passes(run))) == (1, 13)
    run.idle()
    second = run.add([9] * 100 + run.tokens(first), 50)
    run.finish()
    assert run.is_whole(second)
    assert [len(tokens) for tokens in run.draft.prefills] == [100, 128, 200 - 192]


def test_a_long_prompt_reaches_the_draft_in_chunks_while_the_reply_flows(drafted):
    run = drafted()
    group = run.add([9] * 500, 100)
    seen = []
    while not run.backend.speculations:
        run.step(hurry=False)
        seen.append((len(run.draft.prefills), len(run.tokens(group))))
    assert seen[:4] == [(1, 3), (2, 5), (3, 7), (4, 15)]


def test_a_short_reply_is_not_worth_the_drafts_prefill(drafted):
    run = drafted()
    run.add([9] * 900, 3)
    run.finish()
    assert run.draft.prefills == run.draft.launches == []


def test_drafts_end_with_the_draft_models_context(drafted):
    run = drafted(context=40)
    group = run.add([9] * 10, 100)
    run.finish()
    assert run.is_whole(group)
    assert max(seqs[0].row.position + steps for seqs, steps, _ in run.draft.launches) == 40


def test_a_useless_draft_is_probed_ever_more_rarely_and_a_mended_one_is_taken_up(drafted):
    run, target, draft = drafted(lambda history: 4), costs_of("Qwen3-8B"), costs_of("Qwen3-0.6B")
    probed = []
    for token in range(5, 13):
        group = recite(run, [token], [7] * 250)
        probed.append(run.of(group, FinishEvent)[0].acceptance.drafted > 0)
    assert sum(probed[:4]) > sum(probed[4:]) > 0
    wasted = sum(draft.prefill(len(tokens)) for tokens in run.draft.prefills) + sum(
        2 * draft.launch()
        + len(drafts) * draft.step(1, 100)
        + target.check(1, 100, 7, 7)
        - target.step(1, 100)
        for (drafts,), _ in run.backend.speculations
    )
    assert wasted < 0.02 * 2000 * target.step(1, 100)
    run.draft.next_token = lambda history: 7
    groups = (recite(run, [5], [7] * 250) for _ in range(17))
    assert any(run.of(group, FinishEvent)[0].acceptance.accepted > 200 for group in groups)


@pytest.mark.parametrize("fault", [not_finite(3), KernelError("it stalled")], ids=["token", "error"])
def test_a_fault_in_the_draft_only_costs_the_drafts(drafted, fault, caplog):
    run = drafted()
    run.draft.say(repeat(fault))
    group = run.add([5], 200)
    run.finish()
    assert run.is_whole(group)
    assert run.backend.speculations == []
    assert 2 <= caplog.text.count("as the draft model failed: ") <= 4


@pytest.mark.parametrize(("seqs", "drafts"), [(1, 15), (4, 15), (5, 11), (33, 0)])
def test_a_wide_pass_has_room_for_more_sequences_but_for_no_more_drafts_of_one(requests, seqs, drafts):
    run = Rig(requests, max_rows=64)
    batch = [SimpleNamespace(constraint=None)] * seqs
    assert run.scheduler.decoder.max_drafts(batch, Limits(100, bool, None)) == drafts
