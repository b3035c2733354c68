"""int4: (code - zero) * scale. kernels/codecs/int4.cuh is the decoder's twin."""

from itertools import product

import torch
from torch import Tensor

from legato.checkpoint.four_bit import INT4_GROUPS, SCALE_DTYPES, SYMMETRIC_ZERO, ZERO_BITS, Format, FourBit
from legato.weights.codecs.four_bit import TILE_PARTS, FourBitCodec, part_bytes

_FACTOR = 64  # the kernel's codes come out so many times too small, and so are the offsets that it adds


class Int4Codec(FourBitCodec):
    """A field is the scale, and above it any zero, as a bf16 offset."""

    places = tuple(column % 2 * 16 + column // 2 * 4 + bit for column in range(8) for bit in range(4))

    def _group_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.scheme.scale_dtype, torch.uint8

    def _to_fields(self, *planes: Tensor) -> Tensor:
        scales, zeros = planes
        if self.scheme.symmetric:
            return scales.view(torch.int16)
        offsets = zeros.bfloat16().div_(-_FACTOR)
        return torch.stack([scales.view(torch.int16), offsets.view(torch.int16)], -1).view(torch.int32)[
            ..., 0
        ]

    def _from_fields(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        scales = fields.short().view(self.scheme.scale_dtype)
        if self.scheme.symmetric:
            return scales, torch.full_like(fields, SYMMETRIC_ZERO)
        return scales, (fields >> 16).short().view(torch.bfloat16) * -_FACTOR


class Float32Int4Codec(Int4Codec):
    """A field is the scale, with any zero in its last four bits."""

    def _to_fields(self, *planes: Tensor) -> Tensor:
        scales, zeros = planes
        return scales.view(torch.int32) if self.scheme.symmetric else scales.view(torch.int32) | zeros

    def _from_fields(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        if self.scheme.symmetric:
            return fields.view(torch.float32), torch.full_like(fields, SYMMETRIC_ZERO)
        zeros = fields % (1 << ZERO_BITS)
        return (fields ^ zeros).view(torch.float32), zeros


def _codec(scheme: FourBit) -> Int4Codec:
    has_zeros, is_float32 = not scheme.symmetric, scheme.scale_dtype is torch.float32
    field_dtype = torch.int32 if has_zeros or is_float32 else torch.int16
    scales = str(scheme.scale_dtype).removeprefix("torch.")
    return (Float32Int4Codec if is_float32 else Int4Codec)(
        f"int4_{scheme.group}{'_zeros' * has_zeros}_{scales}".removesuffix("_bfloat16"),
        f"Int4Codec<{scheme.group}, {str(has_zeros).lower()}, Scales::{scales.upper()}>",
        bits=4,
        header_bytes=TILE_PARTS * part_bytes(scheme, field_dtype),
        scheme=scheme,
        field_dtype=field_dtype,
    )


INT4_CODECS = tuple(
    _codec(FourBit(Format.INT4, *options)) for options in product(INT4_GROUPS, (True, False), SCALE_DTYPES)
)
