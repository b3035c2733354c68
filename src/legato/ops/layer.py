"""A layer's arithmetic apart from attention. Activations are bf16 [positions, padded width]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.spec import AttentionSpec
from legato.ops.rope import rotate

_WIDENED_ELEMENTS = 1 << 20  # of a matrix at a time, so that the float32 copy stays in the CPU's cache


def project(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """inputs @ matrix.T + bias."""
    if not inputs.is_cpu:
        return F.linear(inputs, matrix, bias)
    # Most CPUs have no bf16 matrix instructions, and torch's stand-in is many times slower than float32.
    wide = inputs.float()
    slabs = torch.split(matrix, max(1, _WIDENED_ELEMENTS // matrix.shape[1]))
    outputs = torch.cat([F.linear(wide, slab.float()) for slab in slabs], dim=-1)
    return (outputs if bias is None else outputs + bias).bfloat16()


def rms_norm(inputs: Tensor, gain: Tensor, width: int, eps: float) -> Tensor:
    """The mean is over `width` elements: the rest of the last axis is zero padding."""
    wide = inputs.float()
    norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale: Tensor = torch.addcmul(norm.new_full((), eps), norm, norm, value=1 / width).rsqrt_()
    return (wide * scale).mul_(gain).bfloat16()


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where gates and ups alternate along the last axis."""
    wide = gate_up.float()
    return (F.silu(wide[..., 0::2].contiguous()) * wide[..., 1::2]).bfloat16()


def split_heads(qkv: Tensor, mixer: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, keys and values, each [positions, heads, head_dim]."""
    heads = qkv[:, : mixer.q_width + 2 * mixer.kv_width].view(len(qkv), -1, mixer.head_dim)
    queries, keys, values = heads.split_with_sizes((mixer.heads, mixer.kv_heads, mixer.kv_heads), dim=1)
    return queries, keys, values


def norm_and_rotate(
    qkv: Tensor, mixer: AttentionSpec, qk_gain: Tensor | None, turns: Tensor, eps: float
) -> None:
    """Apply QK norm and RoPE in place. `qk_gain` is the queries' gain followed by the keys'."""
    stored = heads = qkv[:, : mixer.q_width + mixer.kv_width].view(len(qkv), -1, mixer.head_dim)
    if qk_gain is not None:
        q_gain, k_gain = qk_gain.chunk(2)
        gains = torch.cat((q_gain.expand(mixer.heads, -1), k_gain.expand(mixer.kv_heads, -1)))
        heads = rms_norm(heads, gains, mixer.head_dim, eps)
    stored.copy_(rotate(heads, turns))
