"""The compile-time options of the kernel in kernels/gemm, and which suits a shape."""

import functools
from dataclasses import dataclass, replace

from legato.jit.build import Build
from legato.jit.tensor_map import SLAB_COLUMNS
from legato.model.spec import Activation
from legato.plan.stage import Constants
from legato.weights.codec import Codec
from legato.weights.codecs import BF16

PATCH_TOKENS = 128
WARP_TOKENS = 16

_OUTBOXES = 2  # of each warp
_RING_BYTES = 192 * 1024
_BARRIER_BYTES = 128


@dataclass(frozen=True)
class Variant(Build):
    entry = "gemm/kernel.cu"
    patch_rows: int  # of the matrix, that a block takes at a time
    cluster: int  # the blocks that share them
    codec: Codec = BF16  # of the tiles that it can decode meanwhile
    activation: Activation = Activation.SILU  # of its gated epilogue
    bounded_waits: bool = False  # a stall ends the launch with an error, for work on the kernel

    @property
    def threads(self) -> int:
        """Eight warps multiply, one loads, and three may decode."""
        return 288 if self.codec is BF16 else 384

    @property
    def can_gate(self) -> bool:
        """Its activations must fill whole slabs."""
        return self.patch_rows % (2 * SLAB_COLUMNS) == 0

    @property
    def shared_bytes(self) -> int:
        return _RING_BYTES + _OUTBOXES * PATCH_TOKENS * 2 * SLAB_COLUMNS + _BARRIER_BYTES

    def runs(self, tokens: int) -> int:
        return -(-tokens // (self.cluster * PATCH_TOKENS))

    def spans(self, rows: int) -> int:
        return -(-rows // self.patch_rows)

    def constants(self) -> Constants:
        return {
            "THREADS": self.threads,
            "PATCH_TOKENS": PATCH_TOKENS,
            "WARP_TOKENS": WARP_TOKENS,
            "PATCH_ROWS": self.patch_rows,
            "CLUSTER": self.cluster,
            "CAN_GATE": self.can_gate,
            "ACTIVATION": self.activation,
            "SLOTS": _RING_BYTES // ((PATCH_TOKENS + self.patch_rows) * 2 * SLAB_COLUMNS),
            "OUTBOXES": _OUTBOXES,
            "SHARED_BYTES": self.shared_bytes,
            "BOUNDED_WAITS": self.bounded_waits,
        }

    def declarations(self) -> list[str]:
        return [f"#define WGMMA_N {self.patch_rows}"]  # an asm statement cannot follow a constant

    def held_codecs(self) -> tuple[Codec]:
        return (self.codec,)


# The relative time of a block's step, as measured with every SM at work.
_STEP_COSTS = {
    Variant(256, 2): 100,
    Variant(256, 1): 112,
    Variant(192, 2): 74,
    Variant(192, 1): 82,
    Variant(128, 2): 57,
    Variant(128, 1): 68,
    Variant(64, 2): 42,
    Variant(64, 1): 48,
}
VARIANTS = tuple(_STEP_COSTS)


@functools.cache
def best_variant(
    tokens: int, rows: int, activation: Activation | None, sms: int, codec: Codec = BF16
) -> Variant:
    """All give the same bits, so the choice may follow the GPU."""

    def cost(variant: Variant) -> int:
        waves = -(-variant.runs(tokens) * variant.spans(rows) // (sms // variant.cluster))
        return waves * _STEP_COSTS[variant]

    able = (variant for variant in VARIANTS if variant.can_gate or not activation)
    best = min((variant for variant in able if variant.cluster == 1 or tokens > PATCH_TOKENS), key=cost)
    return replace(best, codec=codec, activation=activation or best.activation)
