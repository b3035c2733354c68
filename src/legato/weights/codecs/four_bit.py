"""What the four-bit codecs share: a word for each piece, and a field of the header for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.four_bit import FourBit, FourBitTensor
from legato.plan.abi import BLOCK_ROWS, CONSUMER_WARPS, FRAGMENT_COLUMNS, TILE_COLUMNS
from legato.plan.layout import Matrix
from legato.weights.codec import Codec
from legato.weights.packed import Packed, Tiles
from legato.weights.parts import Source

if TYPE_CHECKING:
    from legato.checkpoint.checkpoint import Checkpoint

TILE_PARTS = CONSUMER_WARPS  # a header has one for each 128 columns

_HALF_BITS, _HALF_MASK = 16, 0xFFFF
_IN_ORDER = range(32)  # the bits of a word


@dataclass(frozen=True, kw_only=True)
class FourBitCodec(Codec):
    """Its planes are those of a FourBitTensor. All but the codes have fragments that are one column wide."""

    scheme: FourBit
    field_dtype: torch.dtype
    places: ClassVar[tuple[int, ...]]  # in a word, of each bit of a piece's first code, its second, and so on

    def takes(self, checkpoint: "Checkpoint", matrix: Matrix) -> bool:
        return checkpoint.scheme_of(matrix.parts) == self.scheme

    def slices(self, source: Source, part: str, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        return (rows.planes for rows in source.quantized_slices(part, device))

    def dequantize(self, *planes: Tensor) -> Tensor:
        return FourBitTensor(self.scheme, *planes).dequantize().bfloat16()

    @property
    def step_header_bytes(self) -> int:
        return part_bytes(self.scheme, self.field_dtype)

    def read(self, packed: Packed, keep: bool = True) -> tuple[Tensor, ...]:
        codes = packed.data.new_zeros(packed.shape)
        groups = -(-packed.matrix.columns // self.scheme.group)
        by_group = [
            codes.new_zeros(len(codes), groups, BLOCK_ROWS, 1, dtype=dtype) for dtype in self._group_dtypes()
        ]
        if not keep:
            return codes, *by_group
        moves = _moves(self.places, _IN_ORDER).to(codes.device)
        for tiles in packed.tiles(self, packed.data):
            tiles.of(codes).copy_(_unpack(tiles.payloads, moves).view(tiles.of(codes).shape))
            fields = self._fields(tiles).flatten(1, -2)
            for plane, values in zip(by_group, self._from_fields(fields), strict=True):
                own = self._groups(tiles, plane)
                own.copy_(values[:, : own.shape[1]])
        return codes, *by_group

    def write(self, packed: Packed, *planes: Tensor) -> None:
        codes, *by_group = planes
        moves = _moves(_IN_ORDER, self.places).to(codes.device)
        for tiles in packed.tiles(self, packed.data):
            tiles.payloads.copy_(_pack(tiles.of(codes).flatten(-2), moves))
            place, fields = self._fields(tiles), self._to_fields(*(self._groups(tiles, p) for p in by_group))
            missing = place[0].numel() // BLOCK_ROWS - fields.shape[1]  # a short tile has a whole header
            place.copy_(F.pad(fields, (0, 0, 0, missing)).view(place.shape))

    def _group_dtypes(self) -> tuple[torch.dtype, ...]:
        """Of the planes that have a value for each group."""
        return (self.scheme.scale_dtype,)

    def _to_fields(self, *planes: Tensor) -> Tensor:
        raise NotImplementedError

    def _from_fields(self, fields: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _groups(self, tiles: Tiles, plane: Tensor) -> Tensor:
        """Their part of such a plane: [row block][group][row]."""
        ends = (tiles.fragments.start, tiles.fragments.stop)
        first, stop = (-(-end * FRAGMENT_COLUMNS // self.scheme.group) for end in ends)
        return plane[tiles.blocks, first:stop, :, 0]

    def _fields(self, tiles: Tiles) -> Tensor:
        """A view of the headers: [row block][tile][part][group][row]."""
        parts = tiles.headers[..., : TILE_PARTS * self.step_header_bytes // 4].view(self.field_dtype)
        return torch.unflatten(parts, -1, (TILE_PARTS, BLOCK_ROWS, -1)).transpose(-1, -2)


def part_bytes(scheme: FourBit, field_dtype: torch.dtype) -> int:
    return BLOCK_ROWS * TILE_COLUMNS // TILE_PARTS // scheme.group * field_dtype.itemsize


def _pack(codes: Tensor, moves: Tensor) -> Tensor:
    twos = codes.contiguous().view(torch.int16)
    return _move_bits((twos | twos >> 4).to(torch.uint8).view(torch.int32), moves).view(torch.uint8)


def _unpack(payloads: Tensor, moves: Tensor) -> Tensor:
    twos = _move_bits(payloads.contiguous().view(torch.int32), moves).view(torch.uint8).short()
    return ((twos | twos << 4) & 0x0F0F).view(torch.uint8)


def _move_bits(words: Tensor, moves: Tensor) -> Tensor:
    """By looking up each half of a word. Shifts and masks would take e2m1 over 80 passes."""
    low, high = moves.unbind()
    flat = words.flatten()
    moved = low.index_select(0, flat & _HALF_MASK) | high.index_select(0, flat >> _HALF_BITS & _HALF_MASK)
    return moved.view(words.shape)


@cache
def _moves(sources: Sequence[int], targets: Sequence[int]) -> Tensor:
    """The word that each value of either half becomes: int32 [half][value]."""
    values = torch.arange(1 << _HALF_BITS, dtype=torch.int32, device="cpu")
    moves = values.new_zeros(2, len(values))
    for source, target in zip(sources, targets, strict=True):
        half, bit = divmod(source, _HALF_BITS)
        moves[half] |= (values >> bit & 1) << target
    return moves
