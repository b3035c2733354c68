import math

import numpy as np
import pytest
import torch

from legato.backends.protocol import Draw
from legato.errors import KernelError
from legato.ops.sampling import gumbel_noise, sample

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHARES = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])


def exact_noise(seed, position, token):
    """The kernel's formula in Python's integers."""

    def mix(z):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    golden = 0x9E3779B97F4A7C15
    key = mix(mix(seed + golden) + (position + 1) * golden)
    bits = mix(key + (token + 1) * golden) >> 32
    uniform = min(float(np.float32(bits) + np.float32(0.5)) * 2**-32, 1 - 2**-24)
    return -math.log(-math.log1p(-uniform))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("seed", "position"), [(0, 0), (7, 131_071), (2**63, 1), (2**64 - 1, 5)])
def test_the_noise_is_the_kernels(seed, position, device):
    tokens = torch.arange(0, 150_000, 499, device=device)
    expected = torch.tensor([exact_noise(seed, position, token) for token in tokens.tolist()])
    torch.testing.assert_close(gumbel_noise(seed, position, tokens).cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0.0, 1e-38, 1e-300])
def test_greedy_takes_the_lowest_best_id_below_the_limit(temperature, device):
    logits = torch.tensor([9.0, 30.0, 30.0, 20.0, 90.0, torch.nan], device=device)
    assert sample(logits, Draw(4, temperature), 0) == 1


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_logits_must_be_finite(value):
    with pytest.raises(KernelError, match="position 3 are not finite"):
        sample(torch.tensor([1.0, value, 0.0]), Draw(3), 3)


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
    ],
)
def test_draws_follow_the_filtered_softmax(temperature, filters, kept):
    logits = torch.cat((SHARES.log(), torch.tensor([50.0])))
    picks = [sample(logits, Draw(5, temperature, n // 40), n % 40, **filters) for n in range(2000)]
    assert sorted(set(picks)) == kept
    expected = len(picks) * (logits[kept] / temperature).softmax(0)
    counts = torch.bincount(torch.tensor(picks))[kept]
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


@pytest.mark.parametrize("device", DEVICES)
def test_a_wide_nucleus_is_cut_in_the_right_place(device):
    logits = -torch.arange(4000.0, device=device) / 1e5  # nearly flat, so half the mass ends near 1,980
    picks = [sample(logits, Draw(4000, 1.0), position, top_p=0.5) for position in range(200)]
    assert 1900 < max(picks) <= 1981


def test_a_filter_changes_only_the_draws_that_it_excludes():
    for position in range(100):
        free = sample(SHARES.log(), Draw(5, 1.0), position)
        assert free == 0 or sample(SHARES.log(), Draw(5, 1.0), position, top_k=4) == free
