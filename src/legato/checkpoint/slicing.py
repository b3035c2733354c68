"""Large tensors move a few rows at a time, so that no whole one has to be held twice."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

SLICE_ELEMENTS = 1 << 24


def slice_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Those of the runs of whole rows that make up a tensor, in order."""
    rows, *rest = shape
    step = max(1, SLICE_ELEMENTS // math.prod(rest))
    return [(min(step, rows - start), *rest) for start in range(0, rows, step)]


def sliced(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Those runs of a tensor that is at hand, in bf16 on `device`."""
    lengths = [shape[0] for shape in slice_shapes(tensor.shape)]
    return (rows.to(device, torch.bfloat16) for rows in torch.split(tensor, lengths))
