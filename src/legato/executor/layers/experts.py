"""Routing, and GEMMs in which each token has its own experts."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.executor.gemm import EXPERT_TILE_ROWS, TILE_ROWS, gemv, multiply_in_tiles
from legato.executor.kernels import THREADS
from legato.executor.layer import Chunk, Layer
from legato.model.graph import TopK
from legato.model.spec import ExpertsSpec

if TYPE_CHECKING:
    from legato.executor.cuda import CudaExecutor  # noqa: F401 (a base class names it)
    from legato.executor.torch import Executor

_Executor = TypeVar("_Executor", bound="Executor")


class Routing(NamedTuple):
    """Both are [tokens, top_k]."""

    experts: Tensor  # int64, ascending for each token
    weights: Tensor  # float32


class TorchTopK(Layer[TopK, _Executor], runs=TopK):
    def __call__(self, chunk: Chunk, *inputs: Any) -> Routing:
        """The experts are numbered from this rank's first. Those of other ranks become expert `held`."""
        spec, routing = self.node.op.experts, self._select(*inputs)
        if (factors := self.vector("factors")) is not None:
            routing.weights.mul_(factors[routing.experts])
        if observer := self.executor.route_observer:
            for segment, span in zip(chunk.segments, chunk.spans, strict=True):
                observer(self.node.layer, segment.start, routing.experts[span])
        if spec.holders == 1:
            return routing
        own = routing.experts - self.executor.group.rank * spec.held
        return Routing(own.where((own >= 0) & (own < spec.held), spec.held), routing.weights)

    def _select(self, logits: Tensor) -> Routing:
        return route(logits, self.node.op.experts)


class CudaTopK(TorchTopK["CudaExecutor"], runs=TopK, ops="cuda"):
    headers = ("prefill/route.cuh",)

    def _select(self, logits: Tensor) -> Routing:
        weights = logits.new_empty(len(logits), self.node.op.experts.top_k)
        experts = torch.empty_like(weights, dtype=torch.int64)
        self.executor.launch("route", len(logits) * 32 // THREADS, logits, experts, weights)
        return Routing(experts, weights)


def router_logits(inputs: Tensor, router: Tensor) -> Tensor:
    """inputs @ router.T, in float32."""
    # On the CPU the order of a sum depends on its row's place, and in float32 equal rows would not tie.
    if len(inputs) > 1:
        return multiply_in_tiles(inputs, router, TILE_ROWS[inputs.device.type], torch.float64)
    wide = torch.float64 if inputs.is_cpu else torch.float32
    return F.linear(inputs.to(wide), router.to(wide)).float()


def route(logits: Tensor, spec: ExpertsSpec) -> Routing:
    """From the router's float32 [tokens, padded experts] logits. Ties go to the lowest expert."""
    logits = logits[:, : spec.count]
    ranked = logits.argsort(dim=1, descending=True, stable=True)
    experts = ranked[:, : spec.top_k].contiguous().sort(dim=1).values
    if spec.renormalize:
        return Routing(experts, logits.gather(1, experts).softmax(1))
    return Routing(experts, logits.softmax(1).gather(1, experts))


def expert_linear(inputs: Tensor, matrices: Tensor, experts: Tensor) -> Tensor:
    """[tokens, top_k, columns] inputs, each times its expert's matrix, or zeros for one past the last."""
    (tokens, top_k), (count, rows, _) = experts.shape, matrices.shape
    if tokens == 1:
        pairs = zip(experts[0].tolist(), inputs[0], strict=True)
        terms = [gemv(matrices[e], x) if e < count else x.new_zeros(rows) for e, x in pairs]
        return torch.stack(terms)[None]
    order, bounds = group_by_expert(experts, count)
    grouped = _grouped_linear(inputs[order // top_k, order % top_k], matrices, bounds)
    outputs = torch.empty_like(grouped).index_copy_(0, order, grouped).view(tokens, top_k, rows)
    return outputs.masked_fill_(experts[..., None] == count, 0)


def group_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Expert e has the flat indices order[bounds[e] : bounds[e + 1]]."""
    ordered, order = experts.flatten().sort(stable=True)
    return order, torch.searchsorted(ordered, torch.arange(count + 1, device=experts.device))


def _grouped_linear(inputs: Tensor, matrices: Tensor, bounds: Tensor) -> Tensor:
    outputs, rows = inputs.new_empty(len(inputs), matrices.shape[1]), EXPERT_TILE_ROWS[inputs.device.type]
    for matrix, (start, stop) in zip(matrices, pairwise(bounds.tolist()), strict=True):
        if start < stop:
            outputs[start:stop] = multiply_in_tiles(inputs[start:stop], matrix, rows)
    return outputs
