"""The forms that a matrix's tiles can take, and their sizes. docs/quantization.md describes their bytes."""

from enum import IntEnum

from legato.plan.abi import BLOCK_ROWS, EXTENSION_BYTES, FRAGMENT_COLUMNS, HEADER_BYTES, TILE_COLUMNS
from legato.plan.layout import Matrix

_TILES_FOR_EACH_EXTENSION = 32  # a matrix that needs more would often stall the kernel, and stays bf16


class Format(IntEnum):
    BF16 = 0
    LOSSLESS = 1
    FP8_ROWS = 2  # a scale for each row
    FP8_BLOCKS = 3  # a scale for each 128 x 128 weights

    @property
    def is_fp8(self) -> bool:
        return self in (Format.FP8_ROWS, Format.FP8_BLOCKS)

    @property
    def bits(self) -> int:
        return 8 if self.is_fp8 else 12 if self is Format.LOSSLESS else 16

    @property
    def header_bytes(self) -> int:
        return 0 if self is Format.BF16 else HEADER_BYTES

    @property
    def fragment_bytes(self) -> int:
        return BLOCK_ROWS * FRAGMENT_COLUMNS * self.bits // 8

    def block_bytes(self, columns: int) -> int:
        """Of the tiles of one block of rows."""
        return _tiles(columns) * self.header_bytes + columns // FRAGMENT_COLUMNS * self.fragment_bytes

    def extensions(self, matrix: Matrix) -> int:
        """How many there is room for, after the tiles."""
        tiles = matrix.experts * matrix.blocks * _tiles(matrix.columns)
        return -(-tiles // _TILES_FOR_EACH_EXTENSION) if self is Format.LOSSLESS else 0

    def nbytes(self, matrix: Matrix) -> int:
        tiles = matrix.experts * matrix.blocks * self.block_bytes(matrix.columns)
        return tiles + self.extensions(matrix) * EXTENSION_BYTES


def _tiles(columns: int) -> int:
    return -(-columns // TILE_COLUMNS)
