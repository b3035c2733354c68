"""Tensor maps, by which the copy engine, or a warp in its place, moves boxes of a tensor to shared memory."""

import ctypes
import functools
import struct

import torch
from torch import Tensor

from legato.errors import InputError
from legato.jit.bindings import call, driver
from legato.jit.launch import architecture_of, entered

ALIGNMENT = 16  # bytes, of a tensor's address and of every stride but the last
SLAB_COLUMNS = 64  # of bf16: the widest box that can be swizzled

_REMEMBERED = 8192  # layouts: every matrix of a large model, and the addresses that torch's allocator reuses
_TYPES = {
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float8_e4m3fn: "UINT8",
    torch.float32: "FLOAT32",
    torch.int64: "INT64",
}


class TensorMap(ctypes.Structure):
    """`ptx::TensorMap`, as an argument of `Kernel.launch`. It does not keep its tensor alive."""

    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def is_mappable(tensor: Tensor) -> bool:
    return _is_mappable(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def tensor_map(tensor: Tensor, box: tuple[int, ...], swizzle: bool = True) -> TensorMap:
    """`box` is in torch's order of dimensions, and a kernel's coordinates are in the reverse.

    A box lands densely. With `swizzle`, its rows must be 64 bytes, or 128 as in a slab of wgmma.cuh.
    """
    layout = tensor.dtype, tensor.shape, tensor.stride()
    if not architecture_of(tensor.device).has_tma:
        return _describe(tensor.data_ptr(), *layout)
    return _encode(tensor.get_device(), tensor.data_ptr(), *layout, box, swizzle)


@functools.lru_cache(maxsize=_REMEMBERED)
def _is_mappable(address: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    steps = _byte_strides(dtype, shape, strides)
    return strides[-1] == 1 and all(step > 0 and step % ALIGNMENT == 0 for step in (address, *steps))


def _byte_strides(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """All but the last. Torch gives a dimension of size 1 any stride, and the driver checks even those."""
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return [stride * dtype.itemsize if size > 1 else ALIGNMENT for size, stride in outer]


def _require_mappable(
    address: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> None:
    if not _is_mappable(address, dtype, shape, strides):
        raise InputError(
            f"the copy engine needs dense rows that start at multiples of {ALIGNMENT} bytes, "
            f"not strides {strides} from address {address:#x}"
        )


@functools.lru_cache(maxsize=_REMEMBERED)
def _describe(
    address: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> TensorMap:
    """The `TensorMap` of kernels/portable/tensor_copy.cuh. There the kernel names the box."""
    _require_mappable(address, dtype, shape, strides)
    if (row_bytes := shape[-1] * dtype.itemsize) % ALIGNMENT:
        raise InputError(f"this card copies rows in pieces of {ALIGNMENT} bytes, and these have {row_bytes}")
    missing = [1] * (4 - len(shape))
    steps = [*reversed(_byte_strides(dtype, shape, strides)), *missing]
    sizes = [row_bytes, *reversed(shape[:-1]), *missing]
    return TensorMap.from_buffer_copy(struct.pack("Q3q5I76x", address, *steps, *sizes, dtype.itemsize))


@functools.lru_cache(maxsize=_REMEMBERED)
def _encode(
    device: int,
    address: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: bool,
) -> TensorMap:
    _require_mappable(address, dtype, shape, strides)
    cuda, span = driver(), f"{box[-1] * dtype.itemsize}B" if swizzle else "NONE"
    with entered(device):
        encoded = call(
            cuda.cuTensorMapEncodeTiled,
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[dtype]}"),
            len(shape),
            address,
            [cuda.cuuint64_t(size) for size in reversed(shape)],
            [cuda.cuuint64_t(step) for step in reversed(_byte_strides(dtype, shape, strides))],
            [cuda.cuuint32_t(size) for size in reversed(box)],
            [cuda.cuuint32_t(1)] * len(shape),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{span}"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return TensorMap.from_buffer_copy(ctypes.string_at(encoded.getPtr(), ctypes.sizeof(TensorMap)))
