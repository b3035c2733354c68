"""Reads, from one of transformers' layers, what each of Legato's ops would hand on."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from legato.oracle.routing import recorded_routing
from legato.plan.abi import Op

# What each op of each layer hands on, in the order that a step runs them.
Activations = dict[tuple[int, Op], Tensor]


@contextmanager
def tapped(layer: Any, positions: range, into: Activations) -> Iterator[None]:
    """Around one forward pass, adds float32 [position, width] for each op.

    QKV's come before the head norms and RoPE. EXPERT_GATE_UP's are weighted, in ascending order of expert.
    """
    parts: defaultdict[Op, list[Tensor]] = defaultdict(list)
    attention, rows = layer.self_attn, list(positions)
    experts = next((part for part in layer.modules() if type(part).__name__.endswith("Experts")), None)

    def tap(op: Op, module: nn.Module, read: Callable[[Any, Tensor], Tensor]) -> None:
        hook = module.register_forward_hook(lambda _, inputs, output: parts[op].append(read(inputs, output)))
        undo.enter_context(hook)

    def its_input(inputs: Any, output: Tensor) -> Tensor:
        first: Tensor = inputs[0]
        return first[0, rows]

    def its_output(inputs: Any, output: Tensor) -> Tensor:
        return output[0, rows]

    with ExitStack() as undo:
        if attention.layer_idx == 0:
            tap(Op.EMBED, layer.input_layernorm, its_input)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            tap(Op.QKV, projection, its_output)
        tap(Op.ATTEND, attention.o_proj, its_input)
        tap(Op.OUT, layer.post_attention_layernorm, its_input)
        if experts is None:
            tap(Op.GATE_UP, layer.mlp.down_proj, its_input)
            tap(Op.DOWN, layer, its_output)
        else:
            tap(Op.EXPERT_GATE_UP, experts, lambda inputs, _: _gated(experts, *(x[rows] for x in inputs)))
            tap(Op.EXPERT_DOWN, layer, its_output)
        routings = undo.enter_context(recorded_routing(layer))
        yield
    for routing in routings.values():
        parts[Op.ROUTER].append(routing.logits[rows])
    into |= {(attention.layer_idx, op): torch.cat(parts[op], dim=1).float() for op in sorted(parts)}


def _gated(experts: Any, inputs: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
    """transformers keeps this inside one function, where no hook reaches."""
    routes, order = routes.sort(dim=1)
    products = [
        torch.stack([F.linear(row, experts.gate_up_proj[expert]) for expert in chosen])
        for row, chosen in zip(inputs, routes.tolist(), strict=True)
    ]
    gate, up = torch.chunk(torch.stack(products), 2, dim=2)
    gated: Tensor = experts.act_fn(gate) * up * weights.gather(1, order)[..., None]
    return gated.to(inputs.dtype).flatten(1)
