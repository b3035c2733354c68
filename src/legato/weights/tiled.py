"""Weights packed as the decode kernel streams them."""

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.loading import elements, load_matrices, load_vectors


class TiledWeights:
    """`tiles` holds every matrix and `vectors` every gain and bias: flat bf16, at the layout's offsets."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        device = torch.device(device)
        self.layout = layout
        self.tiles = load_matrices(checkpoint, layout, device, _blocks)
        self.vectors, self._vectors = load_vectors(checkpoint, layout, device)

    def matrix(self, name: str) -> Tensor:
        return unpack(self.tiles, self.layout.matrices[name])

    def vector(self, name: str) -> Tensor | None:
        return self._vectors.get(name)

    def embed(self, token_ids: Tensor) -> Tensor:
        table = _blocks(self.tiles, self.layout.matrices["embedding"])
        return table[token_ids // BLOCK_ROWS, token_ids % BLOCK_ROWS].flatten(1).contiguous()


def unpack(tiles: Tensor, matrix: Matrix) -> Tensor:
    """`matrix` in row-major order."""
    return _blocks(tiles, matrix).reshape(matrix.rows, matrix.columns)


def _blocks(tiles: Tensor, matrix: Matrix) -> Tensor:
    return elements(tiles, matrix).view(matrix.blocks, -1, BLOCK_ROWS, FRAGMENT_COLUMNS).transpose(1, 2)
