"""How much prefill may run before the engine turns to its other work."""

from dataclasses import dataclass
from typing import Self

import torch

from legato.model.build import build_graph
from legato.model.cost import layer_weights_read
from legato.model.spec import ModelSpec
from legato.plan.abi import PAGE_POSITIONS

_ATTENTION_SLOWDOWN = 2  # of its multiplications, against those of a matrix product


@dataclass(frozen=True)
class Pacing:
    """Work is counted in tokens at the start of a prompt. Later tokens cost more, as attention grows."""

    among_streams: int  # the work of a turn while running streams wait for it
    alone: int  # and while none does, when only a cancel or an arrival waits
    per_call: int  # any prefill reads all the weights, however short it is
    doubling_position: float  # where a token costs twice as much

    @classmethod
    def of(cls, spec: ModelSpec, device: torch.device) -> Self:
        graph = build_graph(spec)
        per_position = sum(2 * node.width for node in graph.nodes.values() if node.state)
        doubling_position = layer_weights_read(graph) / (per_position * _ATTENTION_SLOWDOWN)
        if device.type == "cpu":
            return cls(among_streams=128, alone=128, per_call=16, doubling_position=doubling_position)
        return cls(among_streams=2048, alone=16384, per_call=384, doubling_position=doubling_position)

    def tokens(self, work: float, start: int) -> int:
        """The tokens from position `start` that `work` pays for, in whole pages."""
        return int(work / self._price(start)) // PAGE_POSITIONS * PAGE_POSITIONS

    def work(self, tokens: int, start: int) -> float:
        return self.per_call + tokens * self._price(start)

    def _price(self, position: int) -> float:
        return 1 + position / self.doubling_position
