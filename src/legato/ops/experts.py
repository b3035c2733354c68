"""Routing, and the experts' arithmetic for many tokens at once."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.spec import ExpertsSpec
from legato.ops.layer import project, swiglu

# Hears an expert layer's index, the position of the first token, and the `Routing.experts` of the tokens.
RouteObserver = Callable[[int, int, Tensor], None]


class Routing(NamedTuple):
    """Both are [tokens, chosen]. A choice is an index into them once they are flattened."""

    experts: Tensor  # int64, ascending for each token
    weights: Tensor  # float32


class Groups(NamedTuple):
    """Expert e has choices[bounds[e] : bounds[e + 1]]. Both are int64."""

    choices: Tensor
    bounds: Tensor


def router_logits(inputs: Tensor, router: Tensor) -> Tensor:
    """inputs @ router.T, in float32."""
    # On the CPU the order of a sum depends on its row's place, and in float32 equal rows would not tie.
    wide = torch.float64 if inputs.is_cpu else torch.float32
    return F.linear(inputs.to(wide), router.to(wide)).float()


def route(logits: Tensor, spec: ExpertsSpec) -> Routing:
    """From the router's float32 [tokens, padded experts] logits. Ties go to the lowest expert."""
    logits = logits[:, : spec.count]
    ranked = logits.argsort(dim=1, descending=True, stable=True)
    experts = ranked[:, : spec.chosen].contiguous().sort(dim=1).values
    if spec.renormalize:
        return Routing(experts, logits.gather(1, experts).softmax(1))
    return Routing(experts, logits.softmax(1).gather(1, experts))


def held_by(rank: int, routing: Routing, spec: ExpertsSpec) -> Routing:
    """With the experts numbered from that rank's first. Those of other ranks become expert `spec.held`."""
    if spec.holders == 1:
        return routing
    own = routing.experts - rank * spec.held
    return Routing(own.where((own >= 0) & (own < spec.held), spec.held), routing.weights)


def group_by_expert(experts: Tensor, count: int) -> Groups:
    """A choice of expert `count` is in no group. Unlike `bincount`, this never waits for the device."""
    ordered, choices = experts.flatten().sort(stable=True)
    return Groups(choices, torch.searchsorted(ordered, torch.arange(count + 1, device=experts.device)))


def mix_experts(inputs: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of each token's experts. The matrices are [experts, rows, columns].

    A choice of the expert after the last adds nothing.
    """
    tokens, chosen = routing.experts.shape
    choices, bounds = group_by_expert(routing.experts, len(gate_up))
    gated = swiglu(_project_groups(inputs[choices // chosen], gate_up, bounds))
    gated = (gated * routing.weights.flatten()[choices, None]).bfloat16()
    grouped = _project_groups(gated, down, bounds)
    terms = torch.empty_like(grouped).index_copy_(0, choices, grouped).view(tokens, chosen, -1)
    terms.masked_fill_(routing.experts[..., None] == len(gate_up), 0)
    total = terms[:, 0].float()
    for slot in range(1, chosen):
        total += terms[:, slot]
    return total.bfloat16()


def _project_groups(inputs: Tensor, matrices: Tensor, bounds: Tensor) -> Tensor:
    if not inputs.is_cpu:
        return F.grouped_mm(inputs, matrices.transpose(1, 2), offs=bounds[1:].int())
    outputs = inputs.new_empty(len(inputs), matrices.shape[1])
    for matrix, (start, stop) in zip(matrices, pairwise(bounds.tolist()), strict=True):
        if start < stop:
            outputs[start:stop] = project(inputs[start:stop], matrix, None)
    return outputs
