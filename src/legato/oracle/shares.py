"""Joins the ranks' shares of each activation into that of the whole model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.spec import AttentionSpec, ExpertsSpec, ModelSpec
from legato.oracle.taps import Activations
from legato.plan.abi import Op


def join_shares(ranks: Sequence[Activations], whole: ModelSpec, share: ModelSpec) -> Activations:
    """Each is [copy, width]. What several ranks hold alike has a copy for each, so that all are judged."""
    if len(ranks) == 1:
        return {place: own[None] for place, own in ranks[0].items()}
    return {place: _join([own[place] for own in ranks], *place, whole, share) for place in ranks[0]}


def _join(parts: list[Tensor], layer: int, op: Op, whole: ModelSpec, share: ModelSpec) -> Tensor:
    if op is Op.HEAD:
        return _side_by_side(parts, share.vocab_share)
    model, own = whole.layers[layer], share.layers[layer]
    match op:
        case Op.QKV:
            return _join_heads(parts, model.mixer, own.mixer)
        case Op.ATTEND:
            return _side_by_side(parts, own.mixer.q_width)
        case Op.GATE_UP:
            return _side_by_side(parts, own.mlp.width)
        case Op.EXPERT_GATE_UP:
            assert isinstance(own.mlp, ExpertsSpec)
            return _join_experts(parts, model.mlp.width, own.mlp)
    return torch.stack(parts)


def _side_by_side(parts: list[Tensor], width: int) -> Tensor:
    return torch.cat([part[:width] for part in parts])[None]


def _join_heads(parts: list[Tensor], model: AttentionSpec, own: AttentionSpec) -> Tensor:
    """Where ranks outnumber the KV heads, neighbours hold copies of one."""
    widths = [own.q_width, own.kv_width, own.kv_width]
    queries, keys, values = torch.split(torch.stack(parts)[:, : sum(widths)], widths, dim=1)
    copies = len(parts) * own.kv_heads // model.kv_heads
    rows = [(queries, keys[copy::copies], values[copy::copies]) for copy in range(copies)]
    return torch.stack([torch.cat([heads.flatten() for heads in row]) for row in rows])


def _join_experts(parts: list[Tensor], width: int, own: ExpertsSpec) -> Tensor:
    if own.holders == 1:
        return torch.cat([part.view(own.chosen, -1) for part in parts], dim=1)[:, :width].reshape(1, -1)
    slots = torch.cat(parts)
    return F.pad(slots, (0, own.chosen * width - len(slots)))[None]  # ranks that routed apart miscount
