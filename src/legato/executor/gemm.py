"""Torch's matrix products. In prefill a row gets the same bits, whatever rows are multiplied with it.

A BLAS orders its sums by the shape of a product, so the rows go through it in tiles of one size. Some also
treat a tile's edges differently, so a tile is only as large as a trial shows to treat all its rows alike.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_ROWS = {"cpu": 32, "cuda": 256}
EXPERT_TILE_ROWS = {"cpu": 16, "cuda": 128}  # an expert gets few of a chunk's tokens

# Most CPUs have no bf16 matrix instructions, and torch's stand-in is many times slower than float32. So a
# matrix is widened, so many elements at a time that the copy stays in the cache.
_WIDENED_ELEMENTS = 1 << 20
_WIDENED_FOR_ONE_ROW = 1 << 19
_TRIALS = 8


def linear(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ matrix.T + bias. A single row is a decode step's, and takes the fastest way."""
    if len(inputs) > 1:
        outputs = multiply_in_tiles(inputs, matrix, TILE_ROWS[inputs.device.type])
        return (outputs if bias is None else outputs.add_(bias)).bfloat16()
    if not inputs.is_cpu:
        return F.linear(inputs, matrix, bias)
    return gemv(matrix, inputs[0], bias)[None]


def gemv(matrix: Tensor, row: Tensor, bias: Tensor | None = None) -> Tensor:
    """matrix @ row + bias, in bf16."""
    if row.is_cpu and _row_goes_first():
        return F.linear(row, matrix, bias)
    return torch.mv(matrix, row) if bias is None else torch.addmv(bias, matrix, row)


def linear_in_float32(inputs: Tensor, matrix: Tensor) -> Tensor:
    """The same with no bias, unrounded: as bf16, the best logits would often tie."""
    if len(inputs) > 1:
        return multiply_in_tiles(inputs, matrix, TILE_ROWS[inputs.device.type])
    if not inputs.is_cpu:
        return torch.mm(inputs, matrix.T, out_dtype=torch.float32)
    row, outputs = inputs[0].float(), torch.empty(len(matrix))
    widened = torch.empty(max(1, _WIDENED_FOR_ONE_ROW // len(row)), len(row))
    for slab, own in zip(torch.split(matrix, len(widened)), torch.split(outputs, len(widened)), strict=True):
        torch.mv(widened[: len(slab)].copy_(slab), row, out=own)
    return outputs[None]


def multiply_in_tiles(inputs: Tensor, matrix: Tensor, rows: int, wide: torch.dtype = torch.float32) -> Tensor:
    """float32 inputs @ matrix.T, in tiles of up to `rows`. A CPU computes in `wide`."""
    on_cpu, count = inputs.is_cpu, len(inputs)
    padded = F.pad(inputs.to(wide) if on_cpu else inputs, (0, 0, 0, -count % rows)).contiguous()
    outputs = inputs.new_empty(len(padded), len(matrix), dtype=torch.float32)
    step = max(1, _WIDENED_ELEMENTS // matrix.shape[1]) if on_cpu else len(matrix)
    for first in range(0, len(matrix), step):
        slab = matrix[first : first + step].to(padded.dtype)
        tile = _uniform_rows(rows, slab.shape, slab.dtype, slab.device, torch.get_num_threads())
        for top in range(0, count, tile):
            outputs[top : top + tile, first : first + step] = _multiply(padded[top : top + tile], slab)
    return outputs[:count]


def _multiply(tile: Tensor, matrix: Tensor) -> Tensor:
    if tile.is_cpu:  # this way round, MKL is as fast with 32 rows as with many
        return torch.mm(matrix, tile.T).T
    return torch.mm(tile, matrix.T, out_dtype=torch.float32)


@cache
def _row_goes_first() -> bool:
    """With AVX-512 and no AMX, oneDNN takes up to twice as long if the row is the second factor.

    The two orders round differently, so the CPU's kind decides and never a timing.
    """
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_amx_tile_supported()


@cache
def _uniform_rows(
    rows: int, shape: torch.Size, dtype: torch.dtype, device: torch.device, threads: int
) -> int:
    """The largest tile, of `rows` or a half or a quarter and so on, in which equal rows stay equal."""
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(shape, dtype=dtype, device=device, generator=generator)
    trials = torch.randn(_TRIALS, shape[1], dtype=dtype, device=device, generator=generator)
    while not all((outputs := _multiply(row.repeat(rows, 1), matrix)).eq(outputs[0]).all() for row in trials):
        rows //= 2
    return rows
