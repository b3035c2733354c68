"""Launches the kernel in kernels/gemm, which multiplies a chunk by a matrix's tiles."""

import ctypes

import torch
from torch import Tensor

from legato.jit.launch import architecture_of, cached_kernel, sm_count
from legato.jit.tensor_map import SLAB_COLUMNS, TensorMap, tensor_map
from legato.model.graph import Epilogue
from legato.model.spec import Activation
from legato.ops.gemm_variant import WARPGROUP_ROWS, Variant, best_variant
from legato.plan.abi import BLOCK_ROWS, HEADER_BYTES
from legato.weights.packed import Packed

_BAND_TOKENS = 2048  # that cross the matrix together


class _Problem(ctypes.Structure):
    """`Problem` in shared.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("matrix", "bias", "outputs")),
        *(
            (name, ctypes.c_uint32)
            for name in ("tokens", "rows", "steps", "runs", "spans", "band", "epilogue", "block_bytes")
        ),
    )


class _Maps(ctypes.Structure):
    """`Maps` in shared.cuh."""

    _fields_ = tuple((name, TensorMap) for name in ("codes", "headers", "inputs", "outputs"))


def multiply(
    inputs: Tensor,
    packed: Packed,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    dtype: torch.dtype = torch.bfloat16,
    variant: Variant | None = None,
    early: bool = False,
) -> Tensor:
    """inputs @ matrix.T + bias, gated by any `activation`, which needs bf16 and a multiple of 16 rows.

    Columns that the inputs lack count as zeros. If `early`, it starts on the weights while the kernel ahead
    of it ends, so they must have been written before that one was launched.
    """
    matrix, tokens, sms = packed.matrix, len(inputs), sm_count(inputs.device)
    variant = (
        variant.on(architecture_of(inputs.device)) if variant else variant_for(tokens, packed, activation)
    )
    runs, spans = variant.runs(tokens), variant.spans(matrix.rows)
    epilogue = Epilogue.GATED if activation else Epilogue.FLOAT32 if dtype.itemsize == 4 else Epilogue.STORE
    shrink = 2 if activation else 1
    outputs = inputs.new_empty(tokens, matrix.rows // shrink, dtype=dtype)
    words, blocks = _words(packed), variant.patch_rows // BLOCK_ROWS
    maps = _Maps(
        tensor_map(words, (blocks, variant.step_bytes // words.itemsize), swizzle=False),
        tensor_map(words, (blocks, (packed.codec.step_header_bytes or HEADER_BYTES) // 8), swizzle=False),
        tensor_map(inputs, (variant.patch_tokens, SLAB_COLUMNS)),
        tensor_map(outputs.view(torch.bfloat16), (variant.outbox_tokens, WARPGROUP_ROWS // shrink)),
    )
    problem = _Problem(
        matrix=words.data_ptr(),
        bias=None if bias is None else bias.data_ptr(),
        outputs=outputs.data_ptr(),
        tokens=tokens,
        rows=matrix.rows,
        steps=2 * -(-matrix.columns // (2 * variant.step_slabs * SLAB_COLUMNS)),
        runs=runs,
        spans=spans,
        band=_BAND_TOKENS // variant.patch_tokens,
        epilogue=epilogue,
        block_bytes=packed.codec.block_bytes(matrix.columns),
    )
    grid = min(sms, runs * spans)
    cached_kernel(variant, "gemm", inputs.device).launch(grid, variant.threads, maps, problem, early=early)
    return outputs


def variant_for(tokens: int, packed: Packed, activation: Activation | None) -> Variant:
    card = sm_count(packed.data.device), architecture_of(packed.data.device)
    return best_variant(tokens, packed.matrix.rows, packed.codec, activation, *card)


def _words(packed: Packed) -> Tensor:
    """[row block][word]. A box is at most 256 elements long, so they are the widest."""
    words = packed.codec.block_bytes(packed.matrix.columns) // 8
    return packed.data.view(torch.int64).as_strided((packed.matrix.blocks, words), (words, 1))
