"""Causal attention by torch's fused kernels, which never hold the matrix of scores."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from legato.model.spec import AttentionSpec

_MASKED_QUERIES = 256  # at a time, which bounds the mask
_FLASH_MAX_HEAD_DIM = 256
_FLASH_MIN_CAPABILITY = (8, 0)
# cuDNN builds a plan for each new shape, and every step of decoding has one.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def first_seen(position: int, mixer: AttentionSpec) -> int:
    """The earliest position that a query at `position` attends to."""
    return max(0, position + 1 - mixer.window) if mixer.window else 0


def attend(queries: Tensor, keys: Tensor, values: Tensor, mixer: AttentionSpec) -> Tensor:
    """All are bf16 [positions, heads, head_dim], and the last query has the last key's position."""
    if len(queries) == 1:
        start, groups = first_seen(len(keys) - 1, mixer), torch.unflatten(queries, 1, (-1, mixer.group))
        return _attend_one(groups, keys[start:], values[start:], mixer.scale).flatten(1, 2)
    if _has_flash(queries):
        return _flash(queries, keys, values, mixer)
    outputs, stop = [], len(keys) - len(queries)
    for block in torch.split(queries, _MASKED_QUERIES):
        start, stop = first_seen(stop, mixer), stop + len(block)
        outputs.append(_masked(block, keys[start:stop], values[start:stop], mixer))
    return torch.cat(outputs)


def _attend_one(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """One position's [1, kv_heads, group, head_dim] queries see all of [positions, kv_heads, head_dim].

    A group stands where SDPA expects a sequence of queries, so its keys and values are read once.
    """
    keys, values = keys.transpose(0, 1).unsqueeze(0), values.transpose(0, 1).unsqueeze(0)
    with nullcontext() if queries.is_cpu else sdpa_kernel(_WITHOUT_CUDNN):
        return F.scaled_dot_product_attention(queries, keys, values, scale=scale)


def _has_flash(queries: Tensor) -> bool:
    head_dim = queries.shape[-1]
    return (
        queries.is_cuda
        and head_dim % 8 == 0
        and head_dim <= _FLASH_MAX_HEAD_DIM
        and torch.cuda.get_device_capability(queries.device) >= _FLASH_MIN_CAPABILITY
        and torch.backends.cuda.is_flash_attention_available()
    )


def _flash(queries: Tensor, keys: Tensor, values: Tensor, mixer: AttentionSpec) -> Tensor:
    """The operator behind SDPA, which unlike SDPA takes a window and aligns the last query and key."""
    outputs: Tensor = torch.ops.aten._flash_attention_forward(
        queries[None],
        keys[None],
        values[None],
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=len(queries),
        max_k=len(keys),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=mixer.scale,
        window_size_left=mixer.window - 1 if mixer.window else -1,
        window_size_right=0,
    )[0]
    return outputs[0]


def _masked(queries: Tensor, keys: Tensor, values: Tensor, mixer: AttentionSpec) -> Tensor:
    count, past = len(queries), len(keys) - len(queries)
    mask = torch.ones(count, len(keys), dtype=torch.bool, device=queries.device).tril_(past)
    if mixer.window:
        mask.triu_(past + 1 - mixer.window)
    # KV heads are the batch, each broadcast over its group. Float32 is fused and fast on every device.
    grouped = queries.float().reshape(count, -1, mixer.group, mixer.head_dim).permute(1, 2, 0, 3)
    keys, values = (
        heads.float().transpose(0, 1)[:, None].expand(-1, mixer.group, -1, -1) for heads in (keys, values)
    )
    outputs = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=mixer.scale)
    return outputs.permute(2, 0, 1, 3).flatten(1, 2).bfloat16()
