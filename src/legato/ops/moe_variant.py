"""The compile-time options of the kernel in kernels/moe, and its build. One build serves every shape."""

from dataclasses import dataclass

from legato.jit.compiler import Cubin, compile_kernel
from legato.jit.header import TILE_CONSTANTS, constant_line, format_lines
from legato.jit.tensor_map import SLAB_COLUMNS
from legato.model.spec import Activation
from legato.plan import abi
from legato.plan.formats import Format
from legato.plan.ops.route import MAX_EXPERTS
from legato.plan.stage import Constants

ENTRY = "moe/kernel.cu"

THREADS = 384
SPAN_ROWS = 256  # of an expert's matrix, in one job
RUN_BATCHES = 8  # of one expert, that take each span together

_SLOTS = 4
_BOOKKEEPING_BYTES = 7 * 1024 + 512  # barriers, jobs and the places of the groups


@dataclass(frozen=True)
class Variant:
    tiles: Format | None = None  # the format that it reads besides bf16 tiles, or None for row-major weights
    activation: Activation = Activation.SILU
    bounded_waits: bool = False  # a stall ends the launch with an error, for work on the kernel

    @property
    def batch_rows(self) -> int:
        """As many as leave registers for the rest."""
        return 176 if self.tiles is None else 160

    @property
    def shared_bytes(self) -> int:
        return _SLOTS * (SPAN_ROWS + self.batch_rows) * 2 * SLAB_COLUMNS + _BOOKKEEPING_BYTES

    def header(self) -> str:
        constants: Constants = {
            "TILED": self.tiles is not None,
            "THREADS": THREADS,
            "SPAN_ROWS": SPAN_ROWS,
            "RUN_BATCHES": RUN_BATCHES,
            "MOST_EXPERTS": MAX_EXPERTS,
            "BATCH_ROWS": self.batch_rows,
            "ACTIVATION": self.activation,
            "SLOTS": _SLOTS,
            "SHARED_BYTES": self.shared_bytes,
            "BOUNDED_WAITS": self.bounded_waits,
            **{name: getattr(abi, name) for name in TILE_CONSTANTS},
        }
        lines = (constant_line(name, value) for name, value in constants.items())
        return "\n".join(["#pragma once", *format_lines(self.tiles or Format.BF16), *lines, ""])

    def compile(self) -> Cubin:
        return compile_kernel(ENTRY, self.header())
