import math

import numpy as np
import pytest
import torch

from legato.backends.sampling.noise import gumbel_noise

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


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
