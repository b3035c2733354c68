"""Shapes for the dense product that end inside a patch, a step, a slab or a cluster."""

from typing import NamedTuple

import torch

from legato.backends.dense_variant import VARIANTS


class Case(NamedTuple):
    tokens: int
    rows: int
    columns: int
    bias: bool = False
    gated: bool = False

    @property
    def variants(self):
        return [variant for variant in VARIANTS if variant.can_gate or not self.gated]

    def arguments(self):
        """The inputs, the row-major matrix and the bias. Drawn on the CPU, for compute-sanitizer."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, scale=1):
            return (torch.randn(shape, generator=generator) * scale).bfloat16().cuda()

        matrix = draw(self.rows, self.columns, scale=self.columns**-0.5)
        return draw(self.tokens, self.columns), matrix, draw(self.rows) if self.bias else None


CASES = [
    Case(1, 8, 32, bias=True),
    Case(100, 72, 96),
    Case(128, 16, 1056, gated=True),
    Case(640, 1040, 32, bias=True, gated=True),
    Case(2500, 2056, 608, bias=True),  # several patches for each block, and a short last band
    Case(2500, 2064, 160, gated=True),
]
