"""Tiles of a matrix that comes from no checkpoint."""

from legato.weights.codecs import BF16
from legato.weights.packed import Packed, block_view


def pack(rows, matrix, codec):
    """A padded, row-major bf16 matrix, as BF16 or LOSSLESS."""
    packed = Packed(matrix, codec, rows.device)
    (plane,) = packed.read(keep=False)
    blocks = block_view(plane, matrix)
    blocks.copy_(rows.reshape(blocks.shape))
    codec.write(packed, plane)
    return packed


def beside_bf16(codec):
    """The codecs of a build whose matrices want this one."""
    return (BF16,) if codec is BF16 else (BF16, codec)
