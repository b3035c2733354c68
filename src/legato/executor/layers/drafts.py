"""The ops that only a trained draft has. Those of its context are made of others, and so serve on Hopper."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.executor.layer import Chunk, Layer
from legato.model.graph import Join, Restart, RowConv, Shortlist, StoreKv
from legato.plan.layout import padded

if TYPE_CHECKING:
    from legato.executor.torch import Executor


class TorchJoin(Layer[Join, "Executor"], runs=Join):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        graph, parts = self.executor.graph, []
        for rows, roles in zip(inputs, self.node.op.norms, strict=True):
            for role in roles:
                rows = self.executor.norm(rows, self.node.weights[role], graph.spec_of(self.node).norm_eps)
            parts.append(rows[:, : graph.spec.hidden])
        return torch.cat(parts, dim=1)


class CudaJoin(TorchJoin, runs=Join, ops="cuda"):
    """The executor's norm is already a kernel."""


class TorchRestart(Layer[Restart, "Executor"], runs=Restart):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        hidden = self.node.width
        return F.pad(inputs[0].split(hidden, dim=1)[self.node.op.part], (0, padded(hidden) - hidden))


class TorchRowConv(Layer[RowConv, "Executor"], runs=RowConv):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        op, hidden, taps = self.node.op, self.node.width, self.vector("taps")
        assert taps is not None
        rows, groups = inputs[0][:, :hidden].float(), hidden // op.group
        shared = inputs[1][:, : 2 * op.taps * groups].unflatten(1, (2, op.taps, groups))[:, op.side]
        factors = shared.float().repeat_interleave(op.group, dim=2) + taps.view(2, op.taps, hidden)[op.side]
        earlier = torch.stack([F.pad(rows, (0, 0, tap, 0))[: len(rows)] for tap in range(op.taps)], dim=1)
        return F.pad((factors * earlier).sum(1), (0, padded(hidden) - hidden)).bfloat16()


class TorchShortlist(Layer[Shortlist, "Executor"], runs=Shortlist):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Tensor:
        """Each row's clusters. Ties go to the lowest."""
        logits: Tensor = inputs[0][:, : self.executor.graph.all_nodes[self.node.inputs[0]].width]
        return logits.argsort(dim=1, descending=True, stable=True)[:, : self.node.op.top]


class TorchStoreKv(Layer[StoreKv, "Executor"], runs=StoreKv):
    def __init__(self, node: Any, executor: "Executor") -> None:
        super().__init__(node, executor)
        attention = replace(node, op=node.op.attention)
        self._attention = Layer.type_of(attention, executor.ops)(attention, executor)

    def __call__(self, chunk: Chunk, *inputs: Any) -> None:
        spec, first = self.node.op.attention, self.node.op.first
        keys_and_values = inputs[0][:, first : first + 2 * spec.kv_width]
        self._attention.write_state(chunk, F.pad(keys_and_values, (spec.projected["q"], 0)))


class CudaStoreKv(TorchStoreKv, runs=StoreKv, ops="cuda"):
    """Attention's own kernel does the work."""
