"""Joins the ranks' shards of each node's output into that of the whole model."""

from collections.abc import Sequence
from typing import Any, assert_never

import torch
from torch import Tensor

from legato.model.graph import Epilogue, Graph, Node, Sharding
from legato.oracle.hooks import Activations


def join_shards(ranks: Sequence[Activations], whole: Graph, shard: Graph) -> Activations:
    """Each is [copy, width]. What several ranks hold alike has a copy for each, so that all are judged."""
    return {
        name: _join(torch.stack([own[name] for own in ranks]), whole.nodes[name], shard.nodes[name])
        for name in ranks[0]
    }


def _join(outputs: Tensor, whole: Node[Any], own: Node[Any]) -> Tensor:
    """Of [rank, width]; or with experts, [rank, selected expert, width]."""
    by_expert = outputs if own.epilogue is Epilogue.EXPERT_GATED else outputs[:, None]
    pieces = torch.split(by_expert[..., : own.width], [width for width, _ in own.outputs], dim=2)
    parts = [
        _join_part(piece, width, sharding)  # only a shard knows whether ranks hold whole experts
        for piece, (width, _), (_, sharding) in zip(pieces, whole.outputs, own.outputs, strict=True)
    ]
    copies = range(max(map(len, parts)))
    return torch.stack(
        [torch.cat([part[copy % len(part)] for part in parts], dim=1).flatten() for copy in copies]
    )


def _join_part(ranks: Tensor, width: int, sharding: Sharding) -> Tensor:
    """[rank, expert, own width] becomes [copy, expert, width]."""
    match sharding:
        case Sharding.EXPERTS | Sharding.COLUMNS | Sharding.FIRST_RANK:  # each has terms, or zeros
            return ranks.sum(0, keepdim=True)
        case Sharding.ROWS:
            return torch.cat(ranks.unbind(), dim=1)[None, :, :width]
        case Sharding.HEADS | Sharding.REPLICATED:  # neighbours hold the copies
            copies = len(ranks) * ranks.shape[2] // width
            return torch.stack([torch.cat(ranks[copy::copies].unbind(), dim=1) for copy in range(copies)])
    assert_never(sharding)
