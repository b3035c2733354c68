"""The kernel samples as backends/sampling/sampler.py does from the same logits. The cases share batches."""

import math
from dataclasses import replace
from functools import cache
from itertools import islice

import pytest
import torch
from kernel.rig import SAMPLER, VOCAB

from legato.backends.protocol import Row, SamplingMetadata, SequenceInput, none_allowed, not_finite
from legato.backends.sampling.sampler import sample
from legato.plan.abi import NARROW_ROWS

STEPS = 5
FAVOURITES = {3: 40.0, 700: 39.0, 1500: 38.0, VOCAB - 1: 37.0}  # no two on one SM
HISTORY = {"token_ids": [700, 9, 3, 3, 17], "prompt_length": 2}


def sequence_input(
    temperature=0.0, vocab_limit=VOCAB, token_ids=(17,), prompt_length=1, mask=None, **sampling
):
    return SequenceInput(
        Row(0, ()), token_ids, SamplingMetadata(vocab_limit, temperature, **sampling), prompt_length, mask
    )


def allowing(tokens, words=-(-VOCAB // 32)):
    bits = torch.zeros(words * 32, dtype=torch.int64)
    bits[list(tokens)] = 1
    return lambda _: (bits.view(-1, 32) << torch.arange(32)).sum(1).int()


PROCESSED = {"processed_logprobs": True, "logprobs": 6, "logprob_token_ids": [*FAVOURITES, 600, 8]}

CASES = {
    "greedy": sequence_input(),
    "hot": sequence_input(3.0),
    "cool": sequence_input(0.7),
    "limited": sequence_input(3.0, vocab_limit=5),
    "top-k-of-1": sequence_input(3.0, top_k=1),
    "top-k-of-2": sequence_input(3.0, top_k=2),
    "top-k-above-the-sm-count": sequence_input(9.0, top_k=200),
    "top-k-of-nearly-all": sequence_input(9.0, vocab_limit=4, top_k=3),
    "tiny-top-p": sequence_input(3.0, top_p=1e-6),
    "small-top-p": sequence_input(3.0, top_p=0.05),
    "large-top-p": sequence_input(3.0, top_p=0.7),
    "min-p": sequence_input(1.0, min_p=0.3),
    "min-p-of-1": sequence_input(3.0, min_p=1.0),
    "top-k-and-top-p": sequence_input(2.0, top_k=50, top_p=0.4),
    "min-p-and-top-k": sequence_input(1.0, min_p=0.5, top_k=300),
    "all-filters": sequence_input(1.0, min_p=0.05, top_k=40, top_p=0.6),
    "bias": sequence_input(1.0, logit_bias={5: 9.0, VOCAB - 1: 9.0, 600: -math.inf}),
    "repetition-of-positive-logits": sequence_input(logit_bias=FAVOURITES, repetition_penalty=1.3, **HISTORY),
    "repetition-of-negative-logits": sequence_input(
        vocab_limit=6, logit_bias=dict.fromkeys(range(6), -20.0), repetition_penalty=2.0, **HISTORY
    ),
    "presence": sequence_input(logit_bias=FAVOURITES, presence_penalty=9.0, **HISTORY),
    "frequency": sequence_input(logit_bias=FAVOURITES, frequency_penalty=4.0, **HISTORY),
    "negative-frequency": sequence_input(3.0, frequency_penalty=-30.0),
    "penalties-under-filters": sequence_input(
        2.0,
        top_k=3,
        top_p=0.9,
        logit_bias=FAVOURITES,
        repetition_penalty=1.1,
        presence_penalty=1.5,
        frequency_penalty=2.0,
        **HISTORY,
    ),
    "min-position": sequence_input(logit_bias={700: 40.0}, stop_tokens=[8, 700], min_position=STEPS - 1),
    "no-top-logprobs": sequence_input(3.0, logprobs=0),
    "one-rank": sequence_input(logprobs=1),
    "twenty-top-logprobs": sequence_input(3.0, top_k=30, logprobs=20),
    "logprobs-ignore-adjustments": sequence_input(logit_bias=FAVOURITES, frequency_penalty=4.0, logprobs=2),
    "more-logprobs-than-tokens": sequence_input(3.0, vocab_limit=3, logprobs=5),
    "named-tokens": sequence_input(3.0, VOCAB - 1, logprobs=1, logprob_token_ids=[*FAVOURITES, 3, 0]),
    "the-most-named-tokens": sequence_input(
        stop_tokens=[8], logprobs=20, logprob_token_ids=range(5, 2181, 17)
    ),
    "processed": sequence_input(0.7, logit_bias={600: -math.inf, 3: 2.0}, **PROCESSED),
    "processed-greedy": sequence_input(top_k=2, top_p=0.5, repetition_penalty=1.3, **HISTORY, **PROCESSED),
    "processed-top-k": sequence_input(2.0, top_k=4, **PROCESSED),
    "processed-top-k-out-of-reach": sequence_input(1.0, top_k=5, logit_bias={3: 40.0}, **PROCESSED),
    "processed-top-p": sequence_input(1.0, top_p=0.3, **PROCESSED),
    "processed-tiny-top-p": sequence_input(1.0, top_p=1e-60, **PROCESSED),
    "processed-all-filters": sequence_input(1.0, min_p=0.05, top_k=40, top_p=0.6, **PROCESSED),
    "processed-min-p": sequence_input(1.0, min_p=0.5, **PROCESSED),
}

MASKED = {
    "greedy": sequence_input(mask=allowing([31, 32, 1500])),
    "the-last-token-alone": sequence_input(3.0, mask=allowing([VOCAB - 1])),
    "under-filters": sequence_input(3.0, top_k=5, top_p=0.8, logprobs=3, mask=allowing(range(1, VOCAB, 7))),
    "processed": sequence_input(3.0, mask=allowing([3, 8, 2000]), **PROCESSED),
    "fewer-than-k": sequence_input(3.0, top_k=50, mask=allowing([15, 16, 2000])),
    "shorter-than-the-vocabulary": sequence_input(3.0, mask=allowing(range(64), words=2)),
    "empty": sequence_input(3.0, top_k=5, logprobs=2, mask=allowing([])),
    "only-a-stop-token-too-early": sequence_input(stop_tokens=[4], min_position=1, mask=allowing([4])),
    "absent": sequence_input(3.0),
}

TIED = {
    "greedy": sequence_input(logprobs=7),
    "top-k-of-1": sequence_input(1.0, top_k=1),
    "top-k-ending-in-a-tie": sequence_input(9.0, top_k=6),
    "tiny-top-p": sequence_input(1.0, top_p=1e-6),
    "top-p-ending-in-a-tie": sequence_input(9.0, top_k=6, top_p=0.4),
    "min-p-of-1": sequence_input(1.0, min_p=1.0),
    "processed": sequence_input(9.0, top_k=6, top_p=0.4, **PROCESSED),
}


def run(backend, cases, steps):
    """By name, each case's samples in one launch, and those that torch makes from the kernel's logits."""
    seqs = [
        replace(case, row=Row(0, [page]), sampling=replace(case.sampling, seed=2**63 + page))
        for page, case in enumerate(cases.values())
    ]
    samples = list(zip(*backend.decode_batch(seqs, steps), strict=True))
    inputs = [[m.token_ids[-1], *(p.token for p in own[:-1])] for m, own in zip(seqs, samples, strict=True)]
    logits = backend.batch_logits([m.row for m in seqs], inputs).cpu()
    results = {}
    for name, m, own, fed, rows in zip(cases, seqs, samples, inputs, logits, strict=True):
        histories = (replace(m, token_ids=[*m.token_ids, *fed[1 : step + 1]]) for step in range(len(rows)))
        results[name] = (
            own,
            [sample(rows[step], history, step) for step, history in enumerate(histories)],
        )
    return results


def assert_same_samples(samples, expected):
    assert [(p.token, p.fault) for p in samples] == [(p.token, p.fault) for p in expected]
    for ours, theirs in zip(samples, expected, strict=True):
        assert list(dict(ours.top_logprobs)) == list(dict(theirs.top_logprobs))
        # Some float32 roundings of numbers below 16.
        assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-5)
        assert [token for token, _ in ours.named] == [token for token, _ in theirs.named]
        assert dict(ours.named) == pytest.approx(dict(theirs.named), abs=1e-5)
        assert ours.ranks == theirs.ranks
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)


@pytest.fixture(scope="module")
def batch_of(sampler):
    @cache
    def run_from(first):
        return run(sampler, dict(islice(CASES.items(), first, first + NARROW_ROWS)), STEPS)

    return lambda name: run_from(list(CASES).index(name) // NARROW_ROWS * NARROW_ROWS)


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
    samples, expected = batch_of(name)[name]
    assert len(samples) == STEPS
    assert_same_samples(samples, expected)


@pytest.mark.parametrize("name", ["hot", "all-filters", "penalties-under-filters", "twenty-top-logprobs"])
def test_alone(sampler, name):
    assert_same_samples(*run(sampler, {name: CASES[name]}, 3)[name])


def test_a_stop_token_comes_at_min_position_and_no_sooner(batch_of):
    samples, _ = batch_of("min-position")["min-position"]
    assert [p.token for p in samples].index(700) == STEPS - 1


@pytest.mark.parametrize("name", MASKED)
def test_under_a_mask(masked, name):
    samples, expected = masked[name]
    assert len(samples) == 1
    assert_same_samples(samples, expected)


def test_only_rows_with_nothing_allowed_have_a_fault(masked):
    faults = {name: sampled for name, ((sampled,), _) in masked.items() if sampled.fault}
    assert faults == dict.fromkeys(["empty", "only-a-stop-token-too-early"], none_allowed(0))


@pytest.mark.parametrize("name", TIED)
def test_among_tied_logits(tied, name):
    assert_same_samples(*tied[name])


@pytest.mark.parametrize("name", ["top-k-of-1", "tiny-top-p"])
def test_a_filter_that_leaves_one_token_is_greedy_where_the_best_tie(tied, name):
    assert [sampled.token for sampled in tied[name][0]] == [sampled.token for sampled in tied["greedy"][0]]


def test_one_rows_nan_ends_the_launch_and_harms_no_other(load_sampler):
    table = torch.randn(VOCAB, SAMPLER["hidden_size"], generator=torch.Generator().manual_seed(0))
    table[700, 0] = math.nan
    cases = {
        "before": CASES["all-filters"],
        "struck": sequence_input(1.0, top_p=0.5, logprobs=2, logit_bias={700: 40.0}),
        "after": CASES["one-rank"],
    }
    results = run(load_sampler({"model.embed_tokens.weight": table}), cases, STEPS)
    for samples, expected in results.values():
        assert_same_samples(samples, expected)
    assert [samples[-1].fault for samples, _ in results.values()] == [None, not_finite(1).fault, None]


@pytest.mark.parametrize(("vocab_limit", "fault"), [(VOCAB, not_finite(0).fault), (VOCAB - 1, None)])
def test_one_nan_logit_is_a_fault_only_below_the_vocab_limit(load_sampler, vocab_limit, fault):
    head = torch.ones(VOCAB, SAMPLER["hidden_size"])
    head[-1, 0] = math.nan
    case = sequence_input(1.0, vocab_limit, top_p=0.5, logprobs=1)
    samples, expected = run(load_sampler({"lm_head.weight": head}), {"only": case}, 1)["only"]
    assert samples[0].fault == fault
    assert_same_samples(samples, expected)
