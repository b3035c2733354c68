"""A prompt's first token: the decode kernel, planned for the head alone, samples it from prefill's residual.

That program is the model's without its layers. Its embedding is a small table into which the final residuals
are copied, so a row's "token" is its place in the table. All of the sampler then works as in any other step.
"""

from dataclasses import replace

import torch
from torch import Tensor

from legato.model.build import build_graph
from legato.model.spec import ModelSpec
from legato.plan.abi import BLOCK_ROWS, NARROW_ROWS
from legato.plan.layout import WeightLayout
from legato.weights.codecs import BF16
from legato.weights.packed import Packed, block_view
from legato.weights.tiled import TiledWeights


def head_spec(spec: ModelSpec) -> ModelSpec:
    return replace(spec, layers=(), tied_head=False, embedding_scale=1.0, draft=None)


class HeadWeights:
    """What that program reads: the table, and the model's own final norm and head."""

    def __init__(self, weights: TiledWeights) -> None:
        graph = weights.layout.graph
        layout = WeightLayout(build_graph(head_spec(graph.spec)))
        self._weights, self._head = weights, graph.head.weights["matrix"].name
        final_norm = weights.layout.offset(graph.head.weights["norm"])
        self.vectors = weights.vectors[final_norm:][: layout.vector_elements]  # it is that program's only one
        self._table = Packed(
            replace(layout.matrices["embedding"], rows=NARROW_ROWS), BF16, self.vectors.device
        )
        self._blocks = block_view(self._table.read()[0], self._table.matrix)[0].unbind()

    @property
    def packed(self) -> dict[str, Packed]:
        return {"embedding": self._table, "head": self._weights.packed[self._head]}

    def load(self, residuals: Tensor) -> None:
        """Up to `NARROW_ROWS` of them."""
        for block, rows in zip(self._blocks, torch.split(residuals, BLOCK_ROWS), strict=False):
            block[: len(rows)].copy_(rows.view(len(rows), *block.shape[1:]))
