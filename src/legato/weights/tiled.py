"""Weights packed as the decode kernel streams them."""

import torch
from torch import Tensor

from legato.checkpoint.checkpoint import Checkpoint
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.plan.layout import Matrix, WeightLayout
from legato.weights.loading import elements, load


class TiledWeights:
    """`tiles` holds every matrix and `vectors` every gain and bias: flat bf16, at the layout's offsets."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, device: torch.device | str) -> None:
        self.layout = layout
        self.storage = load(checkpoint, layout, torch.device(device), _blocks)
        self.tiles, self.vectors = self.storage.matrices, self.storage.vectors

    def matrix(self, name: str) -> Tensor:
        return unpack(self.tiles, self.layout.matrices[name])

    def vector(self, name: str) -> Tensor | None:
        return self.storage.named_vectors.get(name)

    def embed(self, token_ids: Tensor) -> Tensor:
        table = _blocks(self.tiles, self.layout.matrices["embedding"])[0]
        return table[token_ids // BLOCK_ROWS, token_ids % BLOCK_ROWS].flatten(1).contiguous()


def unpack(tiles: Tensor, matrix: Matrix) -> Tensor:
    """`matrix` in row-major order, one expert below another."""
    return _blocks(tiles, matrix).reshape(-1, matrix.columns)


def _blocks(tiles: Tensor, matrix: Matrix) -> Tensor:
    packed = elements(tiles, matrix).view(matrix.experts, matrix.blocks, -1, BLOCK_ROWS, FRAGMENT_COLUMNS)
    return packed.transpose(2, 3)
