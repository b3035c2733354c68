"""The compile-time options of the kernel in kernels/gemm, and which suits a shape."""

import functools
from dataclasses import dataclass, replace
from typing import Self

from legato.jit.build import Build, enum_declaration
from legato.jit.tensor_map import SLAB_COLUMNS
from legato.model.graph import Epilogue
from legato.model.spec import Activation
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.plan.cards import HOPPER, Architecture
from legato.plan.layout import round_up
from legato.plan.stage import Constants
from legato.weights.codec import Codec
from legato.weights.codecs import BF16

WARPGROUP_ROWS = 64

_SLOT_ALIGNMENT = 1024  # and the barriers take as much
_SLAB_ROW_BYTES = 2 * SLAB_COLUMNS


@dataclass(frozen=True)
class Variant(Build):
    entry = "gemm/kernel.cu"
    consumers: int  # warpgroups
    patch_tokens: int
    step_slabs: int = 1  # of 64 columns. With few tokens, longer steps spread the cost of each.
    warp_blocks: int = 2  # of 8 rows. With 1 the patch is thin, and twice as many warps share the widening.
    codec: Codec = BF16
    activation: Activation = Activation.SILU  # of its gated epilogue
    bounded_waits: bool = False  # a stall ends the launch with an error, for work on the kernel

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * 128

    @property
    def patch_rows(self) -> int:
        return self.consumers * WARPGROUP_ROWS * self.warp_blocks // 2

    @property
    def step_bytes(self) -> int:
        """Of one block of rows."""
        return self.step_slabs * SLAB_COLUMNS // FRAGMENT_COLUMNS * self.codec.fragment_bytes

    @property
    def outbox_tokens(self) -> int:
        return 32 if self.patch_tokens % 64 or self.patch_tokens < 192 else 64

    @property
    def shared_bytes(self) -> int:
        return self.architecture.shared_bytes

    def on(self, architecture: Architecture) -> Self:
        """Without wgmma, a warp also holds the other operand, and a step is short enough for 99 KB.

        Each warp loads all of that operand, so in the largest patch it has two panels of rows to use it on.
        """
        if architecture.has_wgmma:
            return super().on(architecture)
        blocks, tokens = (4, 96) if self.patch_tokens > 128 else (max(self.warp_blocks, 2), self.patch_tokens)
        consumers = min(self.consumers, 2)
        steps = self.step_slabs if consumers == 1 and tokens == 32 else 1
        shaped = replace(self, consumers=consumers, patch_tokens=tokens, step_slabs=steps, warp_blocks=blocks)
        return replace(shaped, architecture=architecture)

    def runs(self, tokens: int) -> int:
        return -(-tokens // self.patch_tokens)

    def spans(self, rows: int) -> int:
        return -(-rows // self.patch_rows)

    def constants(self) -> Constants:
        weights = self.patch_rows // BLOCK_ROWS * (self.step_bytes + self.codec.step_header_bytes)
        slot = round_up(self.step_slabs * self.patch_tokens * _SLAB_ROW_BYTES + weights, _SLOT_ALIGNMENT)
        outboxes = 2 * self.consumers * self.outbox_tokens * _SLAB_ROW_BYTES * self.architecture.has_wgmma
        return {
            "THREADS": self.threads,
            "CONSUMERS": self.consumers,
            "PATCH_TOKENS": self.patch_tokens,
            "STEP_SLABS": self.step_slabs,
            "WARP_BLOCKS": self.warp_blocks,
            "OUTBOX_TOKENS": self.outbox_tokens,
            "SLOTS": (self.shared_bytes - _SLOT_ALIGNMENT - outboxes) // slot,
            "ACTIVATION": self.activation,
            "SHARED_BYTES": self.shared_bytes,
            "BOUNDED_WAITS": self.bounded_waits,
        }

    def declarations(self) -> list[str]:
        return [enum_declaration(Epilogue)]

    def held_codecs(self) -> tuple[Codec]:
        return (self.codec,)


# The relative time of a block's slab, as measured with every SM at work.
_SLAB_COSTS = {
    Variant(1, 32, 2, warp_blocks=1): 16,
    Variant(1, 64, 2, warp_blocks=1): 17,
    Variant(1, 32, 2): 20,
    Variant(1, 64, 2): 22,
    Variant(1, 128): 26,
    Variant(2, 32, 2): 26,
    Variant(2, 64, 2): 29,
    Variant(2, 128): 33,
    Variant(3, 32, 2): 32,
    Variant(3, 64, 2): 37,
    Variant(3, 128): 44,
    Variant(2, 160): 39,
    Variant(2, 192): 42,
    Variant(2, 256): 48,
}
_RAGGED_COST = 1.25  # TMA is slow to fill a box that reaches past the tokens
VARIANTS = tuple(_SLAB_COSTS)


@functools.cache
def best_variant(
    tokens: int,
    rows: int,
    codec: Codec,
    activation: Activation | None,
    sms: int,
    architecture: Architecture = HOPPER,
) -> Variant:
    """All give the same bits, so the choice may follow the GPU."""

    def cost(variant: Variant) -> float:
        waves = -(-variant.runs(tokens) * variant.spans(rows) // sms)
        if not architecture.has_wgmma:  # an estimate: a step's loads from shared memory, and a fixed cost
            return waves * (variant.consumers * (variant.patch_tokens + 16 * variant.warp_blocks) + 64)
        return (
            waves * _SLAB_COSTS[variant.on(HOPPER)] * (_RAGGED_COST if tokens % variant.patch_tokens else 1)
        )

    best = min((variant.on(architecture) for variant in VARIANTS), key=cost)
    return replace(best, codec=codec, activation=activation or best.activation)
