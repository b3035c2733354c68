import math

import numpy as np
import pytest
import torch

from legato.backends.protocol import (
    Row,
    SampledToken,
    SamplingMetadata,
    SequenceInput,
    none_allowed,
    not_finite,
)
from legato.backends.sampling.logprobs import score_tokens
from legato.backends.sampling.noise import gumbel_noise
from legato.backends.sampling.sampler import adjust, sample

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHARES = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])


def sequence_input(sampling, prompt=(), reply=(), allowed=None):
    mask = None
    if allowed is not None:
        words = np.zeros(max(allowed, default=0) // 32 + 1, dtype=np.uint32)
        for token in allowed:
            words[token // 32] |= 1 << token % 32
        mask = {(): torch.from_numpy(words.view(np.int32))}.get
    return SequenceInput(Row(0, ()), [*prompt, *reply], sampling, len(prompt), mask)


def sample_token(logits, sampling, position):
    sampled = sample(logits, sequence_input(sampling), position)
    assert not sampled.fault
    return sampled.token


def random_logits(vocab, seed=0, device="cpu"):
    return (3 * torch.randn(vocab, generator=torch.Generator().manual_seed(seed))).to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0.0, 1e-38, 1e-300])
def test_greedy_takes_the_lowest_best_id_below_the_limit(temperature, device):
    logits = torch.tensor([9.0, 30.0, 30.0, 20.0, 90.0, torch.nan], device=device)
    assert sample(logits, sequence_input(SamplingMetadata(4, temperature)), 0) == SampledToken(1)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_logits_must_be_finite_even_where_they_are_ruled_out(value):
    logits = torch.tensor([1.0, value, 0.0])
    assert sample(logits, sequence_input(SamplingMetadata(3), allowed=[0]), 3) == not_finite(3)


@pytest.mark.parametrize(
    ("temperature", "filters", "kept"),
    [
        (1.0, {}, [0, 1, 2, 3, 4]),
        (2.0, {"top_k": -1}, [0, 1, 2, 3, 4]),
        (0.7, {"top_k": 3}, [1, 3, 4]),
        (1.0, {"top_p": 0.75, "top_k": 99}, [1, 3, 4]),
        (1.0, {"top_p": 0.75, "top_k": 3}, [1, 3]),  # top-p sees the shares that top-k left
        (1.0, {"top_p": 0.75, "min_p": 0.3}, [1, 3]),
        (0.5, {"min_p": 0.3}, [1, 3]),  # the temperature comes first
        (1.0, {"top_p": 1e-9}, [1]),
        (1.0, {"min_p": 1.0}, [1]),
        (1.0, {"top_k": 2, "stop_tokens": [1], "min_position": 99}, [3, 4]),  # filters see what is allowed
    ],
)
def test_samples_follow_the_filtered_softmax(temperature, filters, kept):
    logits = torch.cat((SHARES.log(), torch.tensor([50.0])))
    samples = [
        sample_token(logits, SamplingMetadata(5, temperature, n // 40, **filters), n % 40)
        for n in range(2000)
    ]
    assert sorted(set(samples)) == kept
    expected = len(samples) * (logits[kept] / temperature).softmax(0)
    counts = torch.bincount(torch.tensor(samples))[kept]
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 0.5, 0), (50, 1, 0), (0, 1, 0.05), (200, 0.8, 0.002), (0, 0.01, 0)]
)
def test_filters_keep_what_a_sort_keeps(top_k, top_p, min_p, device):
    for position in range(30):
        logits = random_logits(3000, position).round(decimals=1)  # many ties
        shares = (logits.double() / 2).softmax(0)
        shares[shares < min_p * shares.max()] = 0
        order = shares.argsort(descending=True, stable=True)
        shares[order[top_k or 3000 :]] = 0
        shares[order[shares[order].cumsum(0) - shares[order] >= top_p * shares.sum()]] = 0
        scores = logits / 2 + gumbel_noise(7, position, torch.arange(3000))
        expected = scores.masked_fill(shares == 0, -math.inf).argmax()
        sampling = SamplingMetadata(3000, 2.0, 7, top_k=top_k, top_p=top_p, min_p=min_p)
        assert sample_token(logits.to(device), sampling, position) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {3: -4.5, 9: 100.0, 45: 1.0}},
        {"repetition_penalty": 1.3},
        {"presence_penalty": 0.7},
        {"frequency_penalty": -0.3},
        {
            "logit_bias": {3: -9, 5: 9},
            "repetition_penalty": 0.7,
            "presence_penalty": 1,
            "frequency_penalty": 0.1,
        },
    ],
)
def test_adjustments_are_the_plain_formula_in_float32(settings, device):
    logits, sampling = random_logits(40), SamplingMetadata(40, **settings)
    prompt, reply = [1, 2, 2, 3, 8, 13, 44], [5, 3, 5, 5, 21, 34]
    expected = []
    for token, logit in enumerate(logits.numpy()):
        logit += np.float32(sampling.logit_bias.get(token, 0))
        if token in prompt + reply:
            logit *= np.float32(1 / sampling.repetition_penalty if logit > 0 else sampling.repetition_penalty)
        logit -= np.float32(sampling.frequency_penalty) * np.float32(reply.count(token))
        expected.append(float(logit - np.float32(sampling.presence_penalty * (token in reply))))
    assert adjust(logits.to(device), sequence_input(sampling, prompt, reply), 0).tolist() == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_leaves_only_its_tokens(device):
    allowed = [0, 31, 32, 63, 70]  # the mask ends before the vocabulary does
    adjusted = adjust(
        random_logits(100, device=device), sequence_input(SamplingMetadata(100), allowed=allowed), 0
    )
    assert adjusted.isfinite().nonzero()[:, 0].tolist() == allowed


def test_stop_tokens_wait_for_min_position():
    early = sequence_input(SamplingMetadata(5, stop_tokens=[1, 3, 77], min_position=6))
    assert [sample(SHARES.log(), early, position).token for position in (5, 6)] == [4, 1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("allowed", [[], [1], [5]], ids=["nothing", "an early stop", "beyond the limit"])
def test_ruling_out_every_token_is_a_fault(allowed, temperature):
    sampling = SamplingMetadata(5, temperature, stop_tokens=[1], min_position=9)
    assert sample(random_logits(8), sequence_input(sampling, allowed=allowed), 2) == none_allowed(2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("asked", "given"), [(0, 0), (3, 3), (99, 20)])
def test_logprobs_ignore_adjustments_and_ties_go_to_the_lowest_id(asked, given, device):
    logits = random_logits(40).round()  # with ties, and zeros of both signs
    sampling = SamplingMetadata(30, 0.5, top_k=2, logit_bias={17: 99}, logprobs=asked)
    sampled = sample(logits.to(device), sequence_input(sampling), 0)
    values = logits[:30].tolist()
    log_total = math.log(sum(map(math.exp, values)))
    leaders = sorted(range(30), key=lambda token: -values[token])[:given]
    assert sampled[:2] == (17, pytest.approx(values[17] - log_total))
    assert sampled.top_logprobs == tuple((t, pytest.approx(values[t] - log_total, abs=1e-6)) for t in leaders)


def test_named_tokens_get_their_logprobs():
    sampled = sample(
        SHARES.log(), sequence_input(SamplingMetadata(4, logprobs=0, logprob_token_ids=[3, 4, 0])), 0
    )
    assert [(token, math.exp(logprob)) for token, logprob in sampled.named] == [
        (3, pytest.approx(0.3 / 0.85)),
        (4, 0),
        (0, pytest.approx(0.05 / 0.85)),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_processed_logprobs_are_those_of_transformers_warpers(seed):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(40, generator=torch.Generator().manual_seed(seed))
    top_k, top_p, min_p = (0, 9)[seed % 2], (1, 0.8, 0.3)[seed % 3], (0, 0.2)[seed // 10]
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "logit_bias": {3: 1.0, 4: -math.inf}}
    sampling = SamplingMetadata(
        40, 0.7, seed, logprobs=20, logprob_token_ids=range(40), processed_logprobs=True, **filters
    )
    sampled = sample(logits, sequence_input(sampling), 0)
    keys = expected = (logits + torch.tensor([0, 0, 0, 1, -math.inf] + [0] * 35))[None] / 0.7
    for warp in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p)):
        expected = warp(None, expected)
    expected = expected[0].log_softmax(0).tolist()
    assert [logprob for _, logprob in sampled.named] == pytest.approx(expected, abs=1e-5)
    assert [*sampled.ranks[1:]] == [1 + (keys > key).sum() for key in keys[0]]
    assert sampled.ranks[0] == sampled.ranks[1 + sampled.token]
    assert len(sampled.top_logprobs) == min(20, sum(map(math.isfinite, expected)))


def test_scoring_marks_bad_rows_and_tokens_beyond_the_limit():
    logits = torch.tensor([[0.0, 0.0], [torch.inf, 0.0], [0.0, 0.0]])
    half = pytest.approx(math.log(0.5))
    assert score_tokens(logits, [1, 0, 2], 0, 10) == [
        SampledToken(1, half, ranks=(2,)),
        not_finite(11),
        SampledToken(2, -math.inf, ranks=(3,)),
    ]
