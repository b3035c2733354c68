"""One matrix as tiles, in any codec."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from legato.checkpoint import slicing
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS, TILE_COLUMNS
from legato.plan.layout import Matrix
from legato.weights.codec import Codec

_TILE_FRAGMENTS = TILE_COLUMNS // FRAGMENT_COLUMNS
_CPU_SLAB_ELEMENTS = 1 << 19  # stays in the cache


class Tiles(NamedTuple):
    """Some tiles of one length, as [row block][tile][...]."""

    headers: Tensor  # int32 words
    payloads: Tensor  # [fragment][byte]
    blocks: slice
    fragments: slice

    def of(self, plane: Tensor) -> Tensor:
        """Their part of a plane, as [row block][tile][fragment][row][column]."""
        return torch.unflatten(plane[self.blocks, self.fragments], 1, self.payloads.shape[1:3])


class Packed:
    def __init__(self, matrix: Matrix, codec: Codec, device: torch.device) -> None:
        self.matrix = matrix
        self.codec = codec
        self.data = torch.zeros(codec.nbytes(matrix), dtype=torch.uint8, device=device)
        self.counts: dict[str, int] = {}  # what its codec reports of the last write
        blocks, fragments = matrix.experts * matrix.blocks, matrix.columns // FRAGMENT_COLUMNS
        self.shape = blocks, fragments, BLOCK_ROWS, FRAGMENT_COLUMNS  # of a plane

    def read(self, keep: bool = True) -> tuple[Tensor, ...]:
        return self.codec.read(self, keep)

    def unpack(self) -> Tensor:
        """Row-major bf16, one expert below another."""
        return self.codec.dequantize(*(p.transpose(1, 2).flatten(0, 1).flatten(1) for p in self.read()))

    def tiles(self, codec: Codec, data: Tensor) -> Iterator[Tiles]:
        """All of them, in slabs that bound the temporaries. Each row block may end with a short one."""
        blocks, fragments, *_ = self.shape
        block_bytes = codec.block_bytes(self.matrix.columns)
        by_block = data[: blocks * block_bytes].view(blocks, block_bytes)
        whole = fragments - fragments % _TILE_FRAGMENTS
        cut = codec.block_bytes(whole * FRAGMENT_COLUMNS)
        kinds = (slice(0, whole), slice(0, cut)), (slice(whole, fragments), slice(cut, block_bytes))
        slab = min(slicing.SLICE_ELEMENTS, _CPU_SLAB_ELEMENTS) if data.is_cpu else slicing.SLICE_ELEMENTS
        step = max(1, slab // (BLOCK_ROWS * self.matrix.columns))
        for rows in (slice(first, first + step) for first in range(0, blocks, step)):
            for own, place in kinds:
                if count := -(-(own.stop - own.start) // _TILE_FRAGMENTS):
                    tiles = torch.unflatten(by_block[rows, place], 1, (count, -1))
                    headers, payloads = tiles[..., : codec.header_bytes], tiles[..., codec.header_bytes :]
                    payloads = torch.unflatten(payloads, -1, (-1, codec.fragment_bytes))
                    yield Tiles(headers.view(torch.int32), payloads, rows, own)


def block_view(plane: Tensor, matrix: Matrix) -> Tensor:
    """[expert][row block][row][fragment][column]"""
    return torch.unflatten(plane.transpose(1, 2), 0, (matrix.experts, matrix.blocks))
