"""Four-bit matrices with every code, and the scales that a checkpoint may have but rounding seldom makes."""

import torch

from legato.checkpoint.four_bit import SYMMETRIC_ZERO, Format, FourBitTensor
from legato.weights.codecs import CODECS
from legato.weights.packed import Packed, block_view

FOUR_BIT = {codec.name: codec for codec in CODECS if codec.bits == 4}
# Between them: each format, group, size of field and type of scale.
SAMPLE = [
    FOUR_BIT[name]
    for name in (
        "int4_128",
        "int4_64_float16",
        "int4_32_zeros_float16",
        "nvfp4",
        "mxfp4",
        "int4_128_zeros_float32",
    )
]
DEMANDING = [FOUR_BIT["int4_32_zeros_float16"], FOUR_BIT["nvfp4"]]  # these need the most registers


def awkward(scheme, rows, columns, exact_in_bf16=False):
    """Each row's scales are alike, so that an error in a row of small ones shows in its product."""
    generator = torch.Generator().manual_seed(rows)

    def draw(low, high, width):
        return torch.randint(low, high, (rows, width), generator=generator)

    codes, groups = draw(0, 16, columns).byte(), -(-columns // scheme.group)
    match scheme.format:
        case Format.INT4:  # of either sign, and in some rows subnormal as float16
            scales = (draw(-2047, 2048, groups) * draw(0, 9, groups).sign()) * 2.0 ** draw(-27, -14, 1)
            zeros = torch.full((rows, groups), SYMMETRIC_ZERO) if scheme.symmetric else draw(0, 16, groups)
            if scheme.scale_dtype is torch.float32:
                scales *= 1 + torch.rand(scales.shape, generator=generator)
            return FourBitTensor(scheme, codes, scheme.held_scales(scales), zeros.byte())
        case Format.NVFP4:  # from 0 and the subnormals up to 448
            scales = (draw(-8, 120, 1) + draw(0, 16, groups)).clamp(0, 0x7E)
            by_row = 2.0 ** draw(-16, -11, 1) * (1 if exact_in_bf16 else 1 + draw(0, 1000, 1) / 1000)
            return FourBitTensor(scheme, codes, scales.byte(), by_row)
        case Format.MXFP4:
            return FourBitTensor(scheme, codes, (draw(105, 120, 1) + draw(0, 4, groups)).byte())


def pack_four_bit(tensor, matrix, codec, device="cpu"):
    packed = Packed(matrix, codec, torch.device(device))
    planes = packed.read(keep=False)
    for plane, rows in zip(planes, tensor.planes, strict=True):
        blocks = block_view(plane, matrix)
        blocks.copy_(rows.reshape(blocks.shape))
    codec.write(packed, *planes)
    return packed
