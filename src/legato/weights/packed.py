"""One matrix as tiles, in any format.

Outside them, a matrix here is in fragments: [row block][fragment][row][column].
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from legato.checkpoint import slicing
from legato.checkpoint.fp8 import BLOCK, Fp8Tensor
from legato.errors import CheckpointError
from legato.plan.abi import (
    BLOCK_ROWS,
    EXTENDED_FLAG,
    EXTENSION_BYTES,
    FLAG_BITS,
    FRAGMENT_COLUMNS,
    HEADER_BYTES,
    TILE_COLUMNS,
)
from legato.plan.formats import Format
from legato.plan.layout import Matrix
from legato.weights import lossless

_TILE_FRAGMENTS = TILE_COLUMNS // FRAGMENT_COLUMNS
_CPU_SLAB_ELEMENTS = 1 << 19  # stays in the cache


class _Tiles(NamedTuple):
    """Some tiles of one length, as [row block][tile][...]."""

    headers: Tensor  # int32 words
    payloads: Tensor  # [fragment][byte]
    blocks: slice
    fragments: slice

    def of(self, matrix: Tensor) -> Tensor:
        """Their part of a matrix in fragments, as [row block][tile][fragment][row][column]."""
        return torch.unflatten(matrix[self.blocks, self.fragments], 1, self.payloads.shape[1:3])


class Packed:
    """`data` is flat bytes. A lossless matrix counts its `escapes` and `extended_tiles`."""

    def __init__(self, matrix: Matrix, format: Format, device: torch.device) -> None:
        self.matrix = matrix
        self.format = format
        self.data = torch.zeros(format.nbytes(matrix), dtype=torch.uint8, device=device)
        self.escapes = self.extended_tiles = 0
        blocks, fragments = matrix.experts * matrix.blocks, matrix.columns // FRAGMENT_COLUMNS
        self._shape = blocks, fragments, BLOCK_ROWS, FRAGMENT_COLUMNS

    @property
    def link_word(self) -> int:
        """`Task.packed`."""
        if self.format is Format.LOSSLESS:
            return (len(self.data) - EXTENSION_BYTES) // HEADER_BYTES << FLAG_BITS | EXTENDED_FLAG
        return self.format is not Format.BF16

    def unpack(self) -> Tensor:
        """Row-major bf16, one expert below another. FP8 is rounded to it."""
        if not self.format.is_fp8:
            return _row_major(self.read_bf16())
        codes, scales = map(_row_major, self.read_fp8())
        return Fp8Tensor(codes.view(torch.float8_e4m3fn), scales).dequantize().bfloat16()

    def read_bf16(self, keep: bool = True) -> Tensor:
        """In fragments; a view of `data` if that is bf16. Without `keep`, only the padding need be right."""
        if self.format is Format.BF16:
            return self.data.view(torch.bfloat16).view(self._shape)
        fragments = self.data.new_zeros(self._shape, dtype=torch.bfloat16)
        for tiles in self._tiles(self.format, self.data) if keep else ():
            weights = lossless.decode(tiles.headers.flatten(0, 1), tiles.payloads.flatten(0, 1), self.data)
            tiles.of(fragments).copy_(weights.view(tiles.of(fragments).shape))
        return fragments

    def write_lossless(self, fragments: Tensor) -> None:
        """Or keep `fragments` themselves as bf16: if they pack badly, or if packing raises."""
        # Half-written tiles are never the matrix, since the kernel takes addresses from their headers.
        reusable = self.data if self.format is Format.LOSSLESS else None
        self.format, self.data = Format.BF16, fragments.flatten().view(torch.uint8)
        self.escapes = self.extended_tiles = 0
        data = self.data.new_empty(Format.LOSSLESS.nbytes(self.matrix)) if reusable is None else reusable
        first = free = len(data) - Format.LOSSLESS.extensions(self.matrix) * EXTENSION_BYTES
        data[free:] = 0
        escapes = 0
        for tiles in self._tiles(Format.LOSSLESS, data):
            encoded = lossless.encode(tiles.of(fragments).flatten(0, 1), free)
            if free + encoded.extensions.numel() > len(data):
                return
            tiles.headers.copy_(encoded.headers.view(tiles.headers.shape))
            tiles.payloads.copy_(encoded.payloads.view(tiles.payloads.shape))
            data[free:][: encoded.extensions.numel()] = encoded.extensions.flatten()
            free += encoded.extensions.numel()
            escapes += encoded.escapes
        self.format, self.data = Format.LOSSLESS, data
        self.escapes, self.extended_tiles = escapes, (free - first) // EXTENSION_BYTES

    def read_fp8(self, keep: bool = True) -> tuple[Tensor, Tensor]:
        """The codes as bytes, and the scales, both in fragments: the latter's are one column wide."""
        by_blocks = self.format is Format.FP8_BLOCKS
        codes = self.data.new_zeros(self._shape)
        scale_columns = -(-self.matrix.columns // BLOCK) if by_blocks else 1
        scales = codes.new_zeros(len(codes), scale_columns, BLOCK_ROWS, 1, dtype=torch.float32)
        for tiles in self._tiles(self.format, self.data) if keep else ():
            tiles.of(codes).copy_(tiles.payloads.view(tiles.of(codes).shape))
            held, place = self._scales(tiles, scales)
            place.copy_(held.repeat(1, 1, 1, BLOCK_ROWS // 2) if by_blocks else held[:, :1])
        return codes, scales

    def write_fp8(self, codes: Tensor, scales: Tensor) -> None:
        if self.format is Format.FP8_BLOCKS and _has_other_scales(codes, scales):
            raise CheckpointError(
                f"the FP8 scales of {self.matrix.parts[0]} and its neighbours change within {BLOCK_ROWS} "
                'fused rows, which a tile cannot hold; use quantization="none"'
            )
        for tiles in self._tiles(self.format, self.data):
            tiles.payloads.copy_(tiles.of(codes).flatten(-2))
            held, place = self._scales(tiles, scales)
            held.copy_(place[..., : held.shape[-1]])

    def _scales(self, tiles: _Tiles, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Those in the headers, and their place in `scales`: [row block][tile][scale column][row].

        By blocks, a header holds only the even rows' scale and the odd rows', as gate and up differ.
        """
        held, rows = tiles.headers.view(torch.float32), scales[tiles.blocks, ..., 0]
        if self.format is Format.FP8_ROWS:
            return held[:, :, None, :BLOCK_ROWS], rows[:, None]
        first, stop = (
            -(-end * FRAGMENT_COLUMNS // BLOCK) for end in (tiles.fragments.start, tiles.fragments.stop)
        )
        place = rows[:, first:stop].view(*held.shape[:2], -1, BLOCK_ROWS)
        return held.view(*held.shape[:2], -1, 2)[:, :, : place.shape[2]], place

    def _tiles(self, format: Format, data: Tensor) -> Iterator[_Tiles]:
        """All of them, in slabs that bound the temporaries. Each row block may end with a short one."""
        blocks, fragments, *_ = self._shape
        block_bytes = format.block_bytes(self.matrix.columns)
        by_block = data[: blocks * block_bytes].view(blocks, block_bytes)
        whole = fragments - fragments % _TILE_FRAGMENTS
        cut = format.block_bytes(whole * FRAGMENT_COLUMNS)
        kinds = (slice(0, whole), slice(0, cut)), (slice(whole, fragments), slice(cut, block_bytes))
        slab = min(slicing.SLICE_ELEMENTS, _CPU_SLAB_ELEMENTS) if data.is_cpu else slicing.SLICE_ELEMENTS
        step = max(1, slab // (BLOCK_ROWS * self.matrix.columns))
        for rows in (slice(first, first + step) for first in range(0, blocks, step)):
            for own, place in kinds:
                if count := -(-(own.stop - own.start) // _TILE_FRAGMENTS):
                    tiles = torch.unflatten(by_block[rows, place], 1, (count, -1))
                    payloads = torch.unflatten(tiles[..., HEADER_BYTES:], -1, (-1, format.fragment_bytes))
                    yield _Tiles(tiles[..., :HEADER_BYTES].view(torch.int32), payloads, rows, own)


def pack(rows: Tensor, matrix: Matrix, format: Format) -> Packed:
    """A padded, row-major bf16 matrix, as BF16 or LOSSLESS."""
    packed = Packed(matrix, format, rows.device)
    fragments = packed.read_bf16(keep=False)
    blocks = block_view(fragments, matrix)
    blocks.copy_(rows.reshape(blocks.shape))
    if format is Format.LOSSLESS:
        packed.write_lossless(fragments)
    return packed


def block_view(fragments: Tensor, matrix: Matrix) -> Tensor:
    """[expert][row block][row][fragment][column]"""
    return torch.unflatten(fragments.transpose(1, 2), 0, (matrix.experts, matrix.blocks))


def _has_other_scales(codes: Tensor, scales: Tensor) -> bool:
    """Whether a row, other than padding, has another scale than its block's first of the same parity."""
    differs = (scales - scales[:, :, :2].repeat(1, 1, BLOCK_ROWS // 2, 1)).abs() > 0  # unlike !=, not for NaN
    return bool((differs.any(1)[..., 0] & (codes.amax((1, 3)) > 0)).any())


def _row_major(fragments: Tensor) -> Tensor:
    return fragments.transpose(1, 2).flatten(0, 1).flatten(1)
