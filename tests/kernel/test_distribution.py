"""The kernel's samples follow the filtered distribution, which is found here by sorting, in float64."""

from dataclasses import replace

import pytest
import torch
from kernel.rig import SAMPLER, VOCAB

from legato.backends.protocol import Row, SamplingMetadata, SequenceInput
from legato.plan.abi import NARROW_ROWS

LAUNCHES_AND_STEPS = {"emulator": (1, 8), "cuda": (64, 64)}  # 128 and 65,536 draws
SIGNIFICANCE = 1e-3
FEWEST_EXPECTED = 8  # draws in a bin

SAMPLINGS = {
    "unfiltered": SamplingMetadata(VOCAB, 1.0),
    "top-p": SamplingMetadata(VOCAB, 0.7, top_p=0.8),
    "all-filters": SamplingMetadata(VOCAB, 1.0, min_p=0.02, top_k=20, top_p=0.9),
}


@pytest.fixture(scope="module")
def backend(load_sampler):
    """The head's input is all ones at every step, and its logits follow a power law in a shuffled order."""
    hidden = SAMPLER["hidden_size"]
    ranks = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))
    head = torch.zeros(VOCAB, hidden)
    head[:, 0] = -1.5 * (ranks + 2).log()
    return load_sampler(
        {
            "model.embed_tokens.weight": torch.ones(VOCAB, hidden),
            "model.layers.0.self_attn.o_proj.weight": torch.zeros(hidden, hidden),
            "model.layers.0.mlp.down_proj.weight": torch.zeros(hidden, SAMPLER["intermediate_size"]),
            "model.norm.weight": torch.ones(hidden),
            "lm_head.weight": head,
        }
    )


def probabilities(descending_logits, sampling):
    masses = (descending_logits.double() / sampling.temperature).softmax(0)
    masses[masses < sampling.min_p * masses[0]] = 0
    masses[sampling.top_k or len(masses) :] = 0
    masses[masses.cumsum(0) - masses >= sampling.top_p * masses.sum()] = 0
    return masses / masses.sum()


def p_value(counts, shares):
    """Of Pearson's chi-square. Neighbouring ranks are pooled until a bin expects enough draws."""
    bins = [[0.0, 0.0]]
    for seen, expected in zip(counts.tolist(), (shares * counts.sum()).tolist(), strict=True):
        if bins[-1][1] >= FEWEST_EXPECTED:
            bins.append([0.0, 0.0])
        bins[-1] = [bins[-1][0] + seen, bins[-1][1] + expected]
    *full, rest = torch.tensor(bins, dtype=torch.float64)
    seen, expected = torch.stack([*full[:-1], full[-1] + rest]).T
    statistic = ((seen - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), statistic / 2)


@pytest.mark.parametrize("name", SAMPLINGS)
def test_samples_follow_the_exact_distribution(backend, device, name):
    sampling = SAMPLINGS[name]
    launches, steps = LAUNCHES_AND_STEPS[device]
    tokens = []
    for seeds in torch.arange(launches * NARROW_ROWS).view(launches, -1).tolist():
        seqs = [
            SequenceInput(Row(0, [page]), [0], replace(sampling, seed=seed))
            for page, seed in enumerate(seeds)
        ]
        tokens += [sampled.token for samples in backend.decode_batch(seqs, steps) for sampled in samples]
    assert len(tokens) == launches * steps * NARROW_ROWS
    logits, ranking = backend.last_logits().cpu().sort(descending=True)
    counts = torch.bincount(torch.tensor(tokens), minlength=VOCAB)[ranking]
    exact = probabilities(logits, sampling)
    assert counts[exact == 0].sum() == 0
    assert p_value(counts, exact) > SIGNIFICANCE
    hotter = probabilities(logits, replace(sampling, temperature=sampling.temperature * 2))
    assert p_value(counts, hotter) < SIGNIFICANCE, "too few draws to tell distributions apart"
