"""What a decode step cannot avoid reading. Padding does not count."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, assert_never

from legato.model.graph import Embed, Graph, KvState, LayerInputs, Linear, Node, RecurrentState, State

BF16_BYTES = 2


def parameter_count(graph: Graph) -> int:
    return sum(map(math.prod, graph.shapes.values()))


def layer_weights_read(graph: Graph) -> float:
    """The elements that one token meets before the head."""
    return sum(_each_once([*graph.nodes.values()][:-1]).values())


def weights_read(node: Node[Any], experts_used: float | None = None) -> dict[str, float]:
    """The elements of each of its weights, by name. Of an embedding table, a step reads next to none.

    By default it uses as many experts as one token selects, or this rank's even share of those.
    """
    if isinstance(node.op, Embed | LayerInputs):
        return {}
    read: dict[str, float] = {}
    for role, weight in node.weights.items():
        each = weight.parts[: len(weight.parts) // weight.experts]
        read[weight.name] = sum(math.prod(part.shape) for part in each)
        if role != "norm" and isinstance(node.op, Linear) and (experts := node.op.experts):
            read[weight.name] *= experts.top_k / experts.holders if experts_used is None else experts_used
    return read


def _each_once(nodes: Iterable[Node[Any]], experts_used: float | None = None) -> dict[str, float]:
    """A router and its experts share a norm."""
    return {name: count for node in nodes for name, count in weights_read(node, experts_used).items()}


def step_weight_bytes(
    graph: Graph, experts_used: float | None = None, bytes_each: Mapping[str, float] | None = None
) -> int:
    """`bytes_each` has the size of an element of those weights that are not held in bf16."""
    read = _each_once(graph.nodes.values(), experts_used)
    return round(sum(count * (bytes_each or {}).get(name, BF16_BYTES) for name, count in read.items()))


def position_bytes(graph: Graph) -> int:
    """What a sequence keeps for each of its positions."""
    return sum(map(kv_position_bytes, graph.kv_states))


def kv_position_bytes(state: KvState) -> int:
    return 2 * state.kv_heads * state.head_dim * (1 if state.fp8 else BF16_BYTES)


def state_bytes_read(state: State, position: int) -> int:
    """By a step whose input is at `position`. Writing recurrent state back counts too."""
    match state:
        case KvState():
            return kv_position_bytes(state) * min(position + 1, state.window or position + 1)
        case RecurrentState():
            return state.step_bytes
    assert_never(state)
