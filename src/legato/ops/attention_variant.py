"""The compile-time options of the kernel in kernels/attention, and its build."""

import functools
from dataclasses import dataclass

from legato.jit.build import Build, abi_constants
from legato.plan.stage import Constants

HEAD_DIMS = (64, 128)

# 2^f is about 1 + f (a + f (b + f c)) from 0 to 1, with the least greatest relative error.
EXP2_COEFFICIENTS = (0.69511682, 0.22764482, 0.07706720)
LAZY_SLACK = 8.0  # in log2 units
BLOCK_KEYS = 128

_WARPGROUP_THREADS = 128
_WARPGROUP_ROWS = 64
_SHARED_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 1024  # barriers and tiles
_MOST_SLOTS = 8


@dataclass(frozen=True)
class Variant(Build):
    entry = "attention/kernel.cu"
    head_dim: int
    paged: bool
    consumers: int  # warpgroups
    early_scores: int  # of a lane's 64, those that it weighs before waiting for the previous block's GEMM
    lazy_rescale: bool = True
    polynomial_sixteenths: int = 0  # so many in 16 exponentials avoid the special-function unit
    bounded_waits: bool = False  # a stall ends the launch with an error, for work on the kernel

    @property
    def tile_queries(self) -> int:
        return self.consumers * _WARPGROUP_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * _WARPGROUP_THREADS

    @property
    def slots(self) -> int:
        rows = (_SHARED_BYTES - _BOOKKEEPING_BYTES) // (2 * self.head_dim)
        return min((rows - 2 * self.tile_queries) // BLOCK_KEYS, _MOST_SLOTS)

    @property
    def shared_bytes(self) -> int:
        rows = 2 * self.tile_queries + self.slots * BLOCK_KEYS
        return rows * 2 * self.head_dim + _BOOKKEEPING_BYTES

    def constants(self) -> Constants:
        return {
            "HEAD_DIM": self.head_dim,
            "PAGED": self.paged,
            "CONSUMERS": self.consumers,
            "THREADS": self.threads,
            "TILE_QUERIES": self.tile_queries,
            "BLOCK_KEYS": BLOCK_KEYS,
            "SLOTS": self.slots,
            "SHARED_BYTES": self.shared_bytes,
            "RESCALE_SLACK": LAZY_SLACK if self.lazy_rescale else 0.0,
            "POLYNOMIAL_SIXTEENTHS": self.polynomial_sixteenths,
            **dict(zip(("EXP2_LINEAR", "EXP2_SQUARE", "EXP2_CUBIC"), EXP2_COEFFICIENTS, strict=True)),
            "EARLY_SCORES": self.early_scores,
            "BOUNDED_WAITS": self.bounded_waits,
            **abi_constants("PAGE_POSITIONS", "STRIP_POSITIONS"),
        }


@functools.cache
def best_variant(head_dim: int, paged: bool) -> Variant:
    if head_dim == 64:
        return Variant(head_dim, paged, consumers=3, early_scores=0)
    return Variant(head_dim, paged, consumers=2, early_scores=24)
