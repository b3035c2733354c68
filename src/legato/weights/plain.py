"""Weights as row-major bf16, for the torch backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.abi import BLOCK_ROWS
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.base import Weights
from legato.weights.parts import PartWriter, Source


class PlainWeights(Weights):
    """Fused and padded like the tiles, so that a task's row blocks are a slice of a matrix."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        super().__init__(checkpoint, layout, device)
        self._matrices = {
            name: self.vectors.new_zeros(m.experts * m.rows, m.columns) for name, m in layout.matrices.items()
        }
        self._load()

    def matrix(self, name: str) -> Tensor:
        return self._matrices[name]

    def _write_matrix(self, name: str, matrix: Matrix, parts: Sequence[str], source: Source) -> None:
        blocks = self._matrices[name].view(matrix.experts, matrix.blocks, BLOCK_ROWS, 1, -1)
        for part in parts:
            PartWriter(blocks, matrix, part, self._shapes).extend(source.slices(part, self._device))
