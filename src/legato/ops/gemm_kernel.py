"""Launches the kernel in kernels/gemm, which multiplies a chunk by a matrix in bf16 fragments."""

import ctypes
from typing import NamedTuple

from torch import Tensor

from legato.jit.launch import cached_kernel, sm_count
from legato.jit.tensor_map import SLAB_COLUMNS, tensor_map
from legato.model.spec import Activation
from legato.ops.gemm_variant import PATCH_TOKENS, WARP_TOKENS, Variant, best_variant
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.weights.codec import Codec
from legato.weights.codecs import BF16
from legato.weights.packed import Packed

_BAND_TOKENS = 2048  # that cross the matrix together
_BLOCK_STEP = (SLAB_COLUMNS // FRAGMENT_COLUMNS, BLOCK_ROWS, FRAGMENT_COLUMNS)


class Decoding(NamedTuple):
    """A matrix that is not bf16, and where it goes as contiguous bf16 fragments."""

    packed: Packed
    fragments: Tensor


class _Decoding(ctypes.Structure):
    """`Decoding` in shared.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("tiles", "pieces")),
        *((name, ctypes.c_uint32) for name in ("blocks", "fragments")),
    )


class _Problem(ctypes.Structure):
    """`Problem` in shared.cuh."""

    _fields_ = (
        ("next", _Decoding),
        ("bias", ctypes.c_void_p),
        *((name, ctypes.c_uint32) for name in ("rows", "steps", "runs", "spans", "band", "gated")),
    )


def multiply(
    inputs: Tensor,
    fragments: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    variant: Variant | None = None,
    meanwhile: Decoding | None = None,
    codec: Codec = BF16,
) -> Tensor:
    """inputs @ matrix.T + bias, gated by any `activation`, for which the rows must be a multiple of 16.

    `fragments` is the matrix as [row block][fragment][row][column], with any strides but the last.
    With nothing to decode meanwhile, it runs the build that would decode `codec`.
    """
    (tokens, columns), rows, device = inputs.shape, fragments.shape[0] * BLOCK_ROWS, inputs.device
    decoding, gated = _Decoding(), activation is not None
    if meanwhile:
        packed, target = meanwhile
        codec = packed.codec
        decoding = _Decoding(packed.data.data_ptr(), target.data_ptr(), *target.shape[:2])
    variant = variant or best_variant(tokens, rows, activation, sm_count(device), codec)
    runs, spans, cluster = variant.runs(tokens), variant.spans(rows), variant.cluster
    steps, band = -(-columns // SLAB_COLUMNS), _BAND_TOKENS // (cluster * PATCH_TOKENS)
    outputs = inputs.new_empty(tokens, rows // 2 if gated else rows)
    cached_kernel(variant, "gemm", device).launch(
        sm_count(device) // cluster * cluster,
        variant.threads,
        tensor_map(inputs, (PATCH_TOKENS, SLAB_COLUMNS)),
        tensor_map(fragments, (variant.patch_rows // cluster // BLOCK_ROWS, *_BLOCK_STEP)),
        tensor_map(outputs, (WARP_TOKENS, SLAB_COLUMNS)),
        _Problem(decoding, None if bias is None else bias.data_ptr(), rows, steps, runs, spans, band, gated),
    )
    return outputs


def as_fragments(matrix: Tensor) -> Tensor:
    """A view of a row-major one."""
    return matrix.view(-1, BLOCK_ROWS, matrix.shape[1] // FRAGMENT_COLUMNS, FRAGMENT_COLUMNS).transpose(1, 2)
