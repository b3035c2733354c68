"""Layers of experts with awkward sizes and routings, and what they should give."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from packing import pack

from legato.plan.layout import Matrix


@dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int = 64
    width: int = 32
    experts: int = 5
    top_k: int = 2
    routing: str = "even"

    def arguments(self, device):
        """Those of `moe`. A token may choose an expert twice."""
        generator = torch.Generator().manual_seed(self.tokens)
        x = torch.randn(self.tokens, self.hidden, generator=generator)
        gate_up = (
            torch.randn(self.experts, 2 * self.width, self.hidden, generator=generator) / self.hidden**0.5
        )
        down = torch.randn(self.experts, self.hidden, self.width, generator=generator) / self.width**0.5
        draws, weights = torch.rand(2, self.tokens, self.top_k, generator=generator)
        ids = {
            "even": draws * self.experts,
            "skewed": draws**6 * self.experts,
            "the last": draws * 0 + self.experts - 1,
            "some unnamed": (draws * 2 - 0.7) * self.experts,
            "none named": draws - 2,
        }[self.routing].long()
        return [t.to(device) for t in (x.bfloat16(), ids, weights, gate_up.bfloat16(), down.bfloat16())]


CASES = [
    Case(1, hidden=8, width=8, experts=1, top_k=1),
    Case(1, hidden=2048, width=96, experts=3, top_k=8),
    Case(37, hidden=264, width=136),
    Case(129, hidden=1064, width=72, experts=7, top_k=3, routing="skewed"),
    Case(50, hidden=96, width=1120, routing="some unnamed"),
    Case(9, routing="none named"),
    Case(300, hidden=32, experts=512, top_k=32),
    Case(600, hidden=288, width=160, experts=33, top_k=9, routing="skewed"),
    Case(1500, experts=40, routing="the last"),
]


def definition(x, ids, weights, gate_up, down):
    """Every expert on every token."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(down)):
        gates, ups = (x.float() @ gate_up[expert].float().T).chunk(2, dim=1)
        shares = weights.where(ids == expert, 0).sum(1, keepdim=True).float()
        total += shares * ((F.silu(gates) * ups) @ down[expert].float().T)
    return total


def assert_accurate(outputs, *arguments):
    """Each token is within a few roundings to bf16."""
    expected = definition(*arguments)
    assert (outputs.dtype, outputs.shape) == (arguments[0].dtype, expected.shape)
    assert ((outputs - expected).norm(dim=1) <= 0.012 * expected.norm(dim=1)).all()


def as_tiles(gate_up, down, format):
    """As the engine holds them. The sizes must be whole fragments."""
    alternating = gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return [
        pack(m.flatten(0, 1), Matrix(("w",), False, *m.shape[1:], index=0, experts=len(m)), format)
        for m in (alternating, down)
    ]
