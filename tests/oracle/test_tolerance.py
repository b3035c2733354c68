"""The limits lie exactly where the docs say."""

import math

import pytest
import torch

from legato.oracle.tolerance import Comparison, differing_bits

EXACT = torch.tensor([[1.0, 0.0]] * 5)


def _off_by(*errors):
    return EXACT + torch.tensor([[0.0, error] for error in errors])


@pytest.mark.parametrize(
    ("errors", "first_beyond"),
    [
        ((0.0199, 0.0199, 0.0199, 0.0599, 0.0599), None),
        ((0.0, 0.0201, 0.0201, 0.0, 0.0201), 1),
        ((0.0, 0.0, 0.0, 0.0601, 0.5), 3),
        ((0.0, 0.0, math.nan, 0.0, 0.0), 2),
    ],
)
def test_twice_the_median_and_three_times_the_maximum(errors, first_beyond):
    bf16 = _off_by(0.01, 0.01, 0.01, 0.01, 0.02)
    assert Comparison(_off_by(*errors), EXACT, bf16).first_beyond_tolerance() == first_beyond


def test_only_a_near_tie_excuses_another_best_token():
    exact = torch.tensor([[1.0, 0.81], [1.0, 0.79]])
    comparison = Comparison(exact.flip(1), exact, exact + 0.1)
    assert comparison.top1_matches(comparison.ours) == 0
    assert comparison.first_wrong_top1() == 1


def test_bits_are_compared_and_not_values():
    first, second = torch.tensor([[0.0], [math.nan]]), torch.tensor([[-0.0], [math.nan]])
    assert differing_bits(first, second).tolist() == [True, False]
