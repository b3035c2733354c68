"""Rotary position embedding."""

import torch
from torch import Tensor

from legato.checkpoint.spec import RopeSpec


def rope_table(rope: RopeSpec, positions: int, device: torch.device | str) -> Tensor:
    """float32 [position][cosine, sine][head_dim / 2].

    The angle is rounded to float32, as it was in training: far positions depend on that rounding.
    """
    inv_freq = torch.tensor(rope.inv_freq, dtype=torch.float32, device=device)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), inv_freq)
    return torch.stack((angles.cos(), angles.sin()), dim=1).mul_(rope.scale)


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turn [positions, heads, head_dim] by those positions' rows of the table. The result is float32."""
    cosine, sine = turns.chunk(2, dim=1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat((low * cosine - high * sine, high * cosine + low * sine), dim=-1)


def rotation_matrix(turn: Tensor) -> Tensor:
    """`rotate` for one row of the table, as a float32 matrix that heads multiply from the left."""
    return rotate(torch.eye(turn.numel(), device=turn.device)[None], turn[None])[0]
