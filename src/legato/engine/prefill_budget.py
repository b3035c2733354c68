"""Chunked prefill: how much of it may run before the engine turns to its other work."""

from dataclasses import dataclass
from typing import Self

import torch

from legato.model.build import build_graph
from legato.model.cost import layer_weights_read
from legato.model.spec import ModelSpec
from legato.plan.abi import PAGE_POSITIONS

_ATTENTION_SLOWDOWN = 2  # of its multiplications, against those of a GEMM


@dataclass(frozen=True)
class PrefillBudget:
    """Work is counted in tokens at the start of a prompt. Later tokens cost more, as attention grows."""

    while_decoding: int  # the work of a turn while running sequences wait for it
    while_idle: int  # and while none does, when only a cancel or an arrival waits
    per_call: int  # any prefill reads all the weights, however short it is
    doubling_position: float  # where a token costs twice as much

    @classmethod
    def of(cls, spec: ModelSpec, device: torch.device) -> Self:
        graph = build_graph(spec)
        per_position = sum(2 * node.width for node in graph.nodes.values() if node.state)
        doubling_position = layer_weights_read(graph) / (per_position * _ATTENTION_SLOWDOWN)
        if device.type == "cpu":
            return cls(while_decoding=128, while_idle=128, per_call=16, doubling_position=doubling_position)
        return cls(while_decoding=2048, while_idle=16384, per_call=384, doubling_position=doubling_position)

    def tokens(self, work: float, start: int) -> int:
        """The tokens from position `start` that `work` pays for, in whole pages."""
        return max(0, int(work / self._cost(start))) // PAGE_POSITIONS * PAGE_POSITIONS

    def chunk(self, work: float, start: int) -> int:
        """The same, but at least a page, so that a prompt always moves."""
        return max(self.tokens(work, start), PAGE_POSITIONS)

    def work(self, tokens: int, start: int) -> float:
        return self.per_call + tokens * self._cost(start)

    def _cost(self, position: int) -> float:
        return 1 + position / self.doubling_position
