"""Rotary position embedding."""

import torch
from torch import Tensor

from legato.model.spec import RopeSpec


def rope_table(rope: RopeSpec, positions: int, device: torch.device | str) -> Tensor:
    """float32 [position][cosine, sine][head_dim / 2].

    The angle is rounded to float32, as it was in training: far positions depend on that rounding.
    """
    inv_freq = torch.tensor(rope.inv_freq, dtype=torch.float32, device=device)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), inv_freq)
    return torch.stack((angles.cos(), angles.sin()), dim=1).mul_(rope.scale)


def rotation(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Some positions' rows of the table, as the factors of a head and of its halves swapped."""
    cosine, sine = rows.chunk(2, dim=1)
    return torch.cat((cosine, cosine), dim=2), torch.cat((-sine, sine), dim=2)


def rotate(heads: Tensor, factors: tuple[Tensor, Tensor]) -> Tensor:
    """Of [positions, heads, head_dim]. The result is float32."""
    return torch.addcmul(heads * factors[0], heads.roll(heads.shape[2] // 2, 2), factors[1])
