"""Weights in row-major order, for the torch backend."""

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.loading import elements, load


class PlainWeights:
    """Fused and padded like the tiles, so that a task's row blocks are a slice of a matrix."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        self.storage = load(checkpoint, layout, torch.device(device), _blocks)
        self.vectors = self.storage.vectors
        self._matrices = {
            name: elements(self.storage.matrices, matrix).view(-1, matrix.columns)
            for name, matrix in layout.matrices.items()
        }

    def matrix(self, name: str) -> Tensor:
        return self._matrices[name]

    def vector(self, name: str) -> Tensor | None:
        return self.storage.named_vectors.get(name)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._matrices["embedding"][token_ids]


def _blocks(storage: Tensor, matrix: Matrix) -> Tensor:
    return elements(storage, matrix).view(matrix.experts, matrix.blocks, BLOCK_ROWS, -1, FRAGMENT_COLUMNS)
