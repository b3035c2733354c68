"""The build and the parameter of the kernel for heads of 512, in kernels/prefill/wide_attention.cu."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

from legato.jit.build import Build, abi_constants
from legato.ops.kv_cache import SWIZZLE_PERIOD
from legato.plan.stage import Constants

WIDE_HEAD_DIM = 512


class _Shape(NamedTuple):
    shared_bytes: int
    threads: int
    step_strips: int
    held_operands: int  # of the queries, in registers, for which a short step leaves room


_SHAPES = _Shape(212 * 1024, 256, 2, 0), _Shape(140 * 1024, 256, 1, 0), _Shape(98 * 1024, 128, 1, 2)


class WideProblem(ctypes.Structure):
    """`Problem` in that file."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "pages", "chunk", "sinks", "outputs")),
        *((name, ctypes.c_void_p) for name in ("partial_sums", "partials_weighed")),
        *((name, ctypes.c_uint32) for name in ("token_pieces", "head_pieces", "length", "window")),
        ("shares_splits", ctypes.c_uint32),
        ("scale", ctypes.c_float),
        ("kv_scales", ctypes.c_void_p),
    )


@dataclass(frozen=True)
class WideBuild(Build):
    entry = "prefill/wide_attention.cu"
    kv_heads: int
    tile_heads: int  # a KV head's query heads
    split_keys: int
    fp8_kv: bool = False

    @property
    def _shape(self) -> _Shape:
        return next(shape for shape in _SHAPES if shape.shared_bytes <= self.architecture.shared_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._shape.shared_bytes

    @property
    def threads(self) -> int:
        return self._shape.threads

    @property
    def tile_queries(self) -> int:
        """Two warps share 16."""
        return self.threads // 4

    def constants(self) -> Constants:
        return {
            "HEAD_DIM": WIDE_HEAD_DIM,
            "FP8_KV": self.fp8_kv,
            "KV_HEADS": self.kv_heads,
            "QUERY_GROUP": self.tile_heads,
            "THREADS": self.threads,
            "TILE_ROWS": self.tile_queries,
            "STEP_STRIPS": self._shape.step_strips,
            "HELD_OPERANDS": self._shape.held_operands,
            "SPLIT_KEYS": self.split_keys,
            "SHARED_BYTES": self.shared_bytes,
            "SWIZZLE_PERIOD": SWIZZLE_PERIOD,
            **abi_constants("STRIP_POSITIONS", "PAGE_POSITIONS"),
        }
