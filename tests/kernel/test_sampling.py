"""The kernel picks what backends/sampling/sampler.py picks from the same logits. The cases share batches."""

import math
from dataclasses import replace
from functools import cache
from itertools import islice

import pytest
import torch
from kernel.rig import SAMPLER, VOCAB

from legato.backends.protocol import Draw, Member, Row, none_allowed, not_finite
from legato.backends.sampling.sampler import pick
from legato.plan.abi import MAX_ROWS

STEPS = 5
FAVOURITES = {3: 40.0, 700: 39.0, 1500: 38.0, VOCAB - 1: 37.0}  # no two on one SM
HISTORY = {"token_ids": [700, 9, 3, 3, 17], "prompt_length": 2}


def member(temperature=0.0, vocab_limit=VOCAB, token_ids=(17,), prompt_length=1, mask=None, **draw):
    return Member(Row(0, ()), token_ids, Draw(vocab_limit, temperature, **draw), prompt_length, mask)


def allowing(tokens, words=-(-VOCAB // 32)):
    bits = torch.zeros(words * 32, dtype=torch.int64)
    bits[list(tokens)] = 1
    return lambda: (bits.view(-1, 32) << torch.arange(32)).sum(1).int()


CASES = {
    "greedy": member(),
    "hot": member(3.0),
    "cool": member(0.7),
    "limited": member(3.0, vocab_limit=5),
    "top-k-of-1": member(3.0, top_k=1),
    "top-k-of-2": member(3.0, top_k=2),
    "top-k-above-the-sm-count": member(9.0, top_k=200),
    "top-k-of-nearly-all": member(9.0, vocab_limit=4, top_k=3),
    "tiny-top-p": member(3.0, top_p=1e-6),
    "small-top-p": member(3.0, top_p=0.05),
    "large-top-p": member(3.0, top_p=0.7),
    "min-p": member(1.0, min_p=0.3),
    "min-p-of-1": member(3.0, min_p=1.0),
    "top-k-and-top-p": member(2.0, top_k=50, top_p=0.4),
    "min-p-and-top-k": member(1.0, min_p=0.5, top_k=300),
    "all-filters": member(1.0, min_p=0.05, top_k=40, top_p=0.6),
    "bias": member(1.0, logit_bias={5: 9.0, VOCAB - 1: 9.0, 600: -math.inf}),
    "repetition-of-positive-logits": member(logit_bias=FAVOURITES, repetition_penalty=1.3, **HISTORY),
    "repetition-of-negative-logits": member(
        vocab_limit=6, logit_bias=dict.fromkeys(range(6), -20.0), repetition_penalty=2.0, **HISTORY
    ),
    "presence": member(logit_bias=FAVOURITES, presence_penalty=9.0, **HISTORY),
    "frequency": member(logit_bias=FAVOURITES, frequency_penalty=4.0, **HISTORY),
    "negative-frequency": member(3.0, frequency_penalty=-30.0),
    "penalties-under-filters": member(
        2.0,
        top_k=3,
        top_p=0.9,
        logit_bias=FAVOURITES,
        repetition_penalty=1.1,
        presence_penalty=1.5,
        frequency_penalty=2.0,
        **HISTORY,
    ),
    "min-position": member(logit_bias={700: 40.0}, stop_tokens=[8, 700], min_position=STEPS - 1),
    "no-ranks": member(3.0, logprobs=0),
    "one-rank": member(logprobs=1),
    "twenty-ranks": member(3.0, top_k=30, logprobs=20),
    "ranks-ignore-adjustments": member(logit_bias=FAVOURITES, frequency_penalty=4.0, logprobs=2),
    "more-ranks-than-tokens": member(3.0, vocab_limit=3, logprobs=5),
    "named-tokens": member(3.0, VOCAB - 1, logprobs=1, logprob_token_ids=[*FAVOURITES, 3, 0]),
    "the-most-named-tokens": member(stop_tokens=[8], logprobs=20, logprob_token_ids=range(5, 2181, 17)),
}

MASKED = {
    "greedy": member(mask=allowing([31, 32, 1500])),
    "the-last-token-alone": member(3.0, mask=allowing([VOCAB - 1])),
    "under-filters": member(3.0, top_k=5, top_p=0.8, logprobs=3, mask=allowing(range(1, VOCAB, 7))),
    "fewer-than-k": member(3.0, top_k=50, mask=allowing([15, 16, 2000])),
    "shorter-than-the-vocabulary": member(3.0, mask=allowing(range(64), words=2)),
    "empty": member(3.0, top_k=5, logprobs=2, mask=allowing([])),
    "only-a-stop-token-too-early": member(stop_tokens=[4], min_position=1, mask=allowing([4])),
    "absent": member(3.0),
}

TIED = {
    "greedy": member(logprobs=7),
    "top-k-of-1": member(1.0, top_k=1),
    "top-k-ending-in-a-tie": member(9.0, top_k=6),
    "tiny-top-p": member(1.0, top_p=1e-6),
    "top-p-ending-in-a-tie": member(9.0, top_k=6, top_p=0.4),
    "min-p-of-1": member(1.0, min_p=1.0),
}


def run(backend, cases, steps):
    """By name, each case's picks in one launch, and those that torch makes from the kernel's logits."""
    members = [
        replace(case, row=Row(0, [page]), draw=replace(case.draw, seed=2**63 + page))
        for page, case in enumerate(cases.values())
    ]
    picks = list(zip(*backend.decode_batch(members, steps), strict=True))
    inputs = [[m.token_ids[-1], *(p.token for p in own[:-1])] for m, own in zip(members, picks, strict=True)]
    logits = backend.batch_logits([m.row for m in members], inputs).cpu()
    results = {}
    for name, m, own, fed, rows in zip(cases, members, picks, inputs, logits, strict=True):
        histories = (replace(m, token_ids=[*m.token_ids, *fed[1 : step + 1]]) for step in range(len(rows)))
        results[name] = own, [pick(rows[step], history, step) for step, history in enumerate(histories)]
    return results


def assert_same_picks(picks, expected):
    assert [(p.token, p.fault) for p in picks] == [(p.token, p.fault) for p in expected]
    for ours, theirs in zip(picks, expected, strict=True):
        assert list(dict(ours.likeliest)) == list(dict(theirs.likeliest))
        # Some float32 roundings of numbers below 16.
        assert dict(ours.likeliest) == pytest.approx(dict(theirs.likeliest), abs=1e-5)
        assert [token for token, _ in ours.named] == [token for token, _ in theirs.named]
        assert dict(ours.named) == pytest.approx(dict(theirs.named), abs=1e-5)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)


@pytest.fixture(scope="module")
def batch_of(sampler):
    @cache
    def run_from(first):
        return run(sampler, dict(islice(CASES.items(), first, first + MAX_ROWS)), STEPS)

    return lambda name: run_from(list(CASES).index(name) // MAX_ROWS * MAX_ROWS)


@pytest.fixture(scope="module")
def masked(sampler):
    return run(sampler, MASKED, STEPS)


@pytest.fixture(scope="module")
def tied(load_sampler):
    """Every logit has at least three equals: on other SMs, and beside it in its lane."""
    rows = torch.randn(250, SAMPLER["hidden_size"], generator=torch.Generator().manual_seed(0)) / 8
    return run(load_sampler({"lm_head.weight": rows[torch.arange(VOCAB) // 2 % 250]}), TIED, STEPS)


@pytest.mark.parametrize("name", CASES)
def test_in_a_batch(batch_of, name):
    picks, expected = batch_of(name)[name]
    assert len(picks) == STEPS
    assert_same_picks(picks, expected)


@pytest.mark.parametrize("name", ["hot", "all-filters", "penalties-under-filters", "twenty-ranks"])
def test_alone(sampler, name):
    assert_same_picks(*run(sampler, {name: CASES[name]}, 3)[name])


def test_a_stop_token_comes_at_min_position_and_no_sooner(batch_of):
    picks, _ = batch_of("min-position")["min-position"]
    assert [p.token for p in picks].index(700) == STEPS - 1


@pytest.mark.parametrize("name", MASKED)
def test_under_a_mask(masked, name):
    picks, expected = masked[name]
    assert len(picks) == 1
    assert_same_picks(picks, expected)


def test_only_rows_with_nothing_allowed_have_a_fault(masked):
    faults = {name: picked for name, ((picked,), _) in masked.items() if picked.fault}
    assert faults == dict.fromkeys(["empty", "only-a-stop-token-too-early"], none_allowed(0))


@pytest.mark.parametrize("name", TIED)
def test_among_tied_logits(tied, name):
    assert_same_picks(*tied[name])


@pytest.mark.parametrize("name", ["top-k-of-1", "tiny-top-p"])
def test_a_filter_that_leaves_one_token_is_greedy_where_the_best_tie(tied, name):
    assert [pick.token for pick in tied[name][0]] == [pick.token for pick in tied["greedy"][0]]


def test_one_rows_nan_ends_the_launch_and_harms_no_other(load_sampler):
    table = torch.randn(VOCAB, SAMPLER["hidden_size"], generator=torch.Generator().manual_seed(0))
    table[700, 0] = math.nan
    cases = {
        "before": CASES["all-filters"],
        "struck": member(1.0, top_p=0.5, logprobs=2, logit_bias={700: 40.0}),
        "after": CASES["one-rank"],
    }
    results = run(load_sampler({"model.embed_tokens.weight": table}), cases, STEPS)
    for picks, expected in results.values():
        assert_same_picks(picks, expected)
    assert [picks[-1].fault for picks, _ in results.values()] == [None, not_finite(1).fault, None]


@pytest.mark.parametrize(("vocab_limit", "fault"), [(VOCAB, not_finite(0).fault), (VOCAB - 1, None)])
def test_one_nan_logit_is_a_fault_only_below_the_vocab_limit(load_sampler, vocab_limit, fault):
    head = torch.ones(VOCAB, SAMPLER["hidden_size"])
    head[-1, 0] = math.nan
    case = member(1.0, vocab_limit, top_p=0.5, logprobs=1)
    picks, expected = run(load_sampler({"lm_head.weight": head}), {"only": case}, 1)["only"]
    assert picks[0].fault == fault
    assert_same_picks(picks, expected)
