"""A layer's arithmetic apart from attention. Activations are bf16 [positions, padded width]."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.checkpoint.spec import AttentionSpec

_WIDENED_ELEMENTS = 1 << 20  # of a matrix at a time, so that the float32 copy stays in the CPU's cache
_ZERO = torch.zeros((), dtype=torch.bfloat16, device="cpu")


def project(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """inputs @ matrix.T + bias."""
    if not inputs.is_cpu:
        return F.linear(inputs, matrix, bias)
    # Most CPUs have no bf16 matrix instructions, and torch's stand-in is many times slower than float32.
    outputs = project_in_float32(inputs, matrix)
    return (outputs if bias is None else outputs + bias).bfloat16()


def project_in_float32(inputs: Tensor, matrix: Tensor) -> Tensor:
    """inputs @ matrix.T, unrounded: as bf16, the best logits would often tie."""
    if not inputs.is_cpu:
        return torch.mm(inputs, matrix.T, out_dtype=torch.float32)
    wide = inputs.float()
    slabs = torch.split(matrix, max(1, _WIDENED_ELEMENTS // matrix.shape[1]))
    return torch.cat([F.linear(wide, slab.float()) for slab in slabs], dim=-1)


def rms_norm(inputs: Tensor, gain: Tensor, width: int, eps: float) -> Tensor:
    """The mean is over `width` elements: the rest of the last axis is zero padding."""
    norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    if norm.is_cpu and norm.numel() == 1:
        # Each torch operator on so little data costs far more than Python's own arithmetic.
        return torch.addcmul(_ZERO, inputs, gain, value=(norm.item() ** 2 / width + eps) ** -0.5)
    scale: Tensor = norm.square_().div_(width).add_(eps).rsqrt_()
    return (inputs * scale).mul_(gain).bfloat16()


def swiglu(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where gates and ups alternate along the last axis."""
    return F.silu(gate_up)[..., 0::2] * gate_up[..., 1::2]  # only contiguous input is vectorised


def split_heads(qkv: Tensor, mixer: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, keys and values, each [positions, heads, head_dim]."""
    heads = qkv[:, : mixer.q_width + 2 * mixer.kv_width].view(len(qkv), -1, mixer.head_dim)
    queries, keys, values = heads.split_with_sizes((mixer.heads, mixer.kv_heads, mixer.kv_heads), dim=1)
    return queries, keys, values


def turned_heads(qkv: Tensor, mixer: AttentionSpec) -> Tensor:
    """A view of what QK norm and RoPE act on: [positions, query and then key heads, head_dim]."""
    return qkv[:, : mixer.q_width + mixer.kv_width].view(len(qkv), -1, mixer.head_dim)


def head_gains(qk_norm: Tensor | None, mixer: AttentionSpec) -> Tensor | None:
    """The gain of each of `turned_heads`, from the queries' gain followed by the keys'."""
    if qk_norm is None:
        return None
    if mixer.qk_norm_whole:
        return qk_norm.view(-1, mixer.head_dim)
    q_gain, k_gain = qk_norm.chunk(2)
    return torch.cat((q_gain.expand(mixer.heads, -1), k_gain.expand(mixer.kv_heads, -1)))


def qk_normed(heads: Tensor, gains: Tensor | None, mixer: AttentionSpec, eps: float) -> Tensor:
    """`turned_heads` after the QK norm, if there are `head_gains`."""
    if gains is None:
        return heads
    if not mixer.qk_norm_whole:
        return rms_norm(heads, gains, mixer.head_dim, eps)
    spans = slice(mixer.heads), slice(mixer.heads, None)
    parts = [rms_norm(heads[:, s].flatten(1), gains[s].flatten(), gains[s].numel(), eps) for s in spans]
    return torch.cat(parts, dim=1).view(heads.shape)


def whole_normed(
    heads: Tensor,
    gains: Tensor,
    mixer: AttentionSpec,
    eps: float,
    gather: Callable[[Tensor], Sequence[Tensor]],
) -> Tensor:
    """`qk_normed` where the norm spans the heads of all ranks. `gather` gives a tensor of each."""
    spans = heads.float().split_with_sizes((mixer.heads, mixer.kv_heads), dim=1)
    means = torch.stack([span.square().mean((1, 2), keepdim=True) for span in spans])
    scales = torch.stack([*gather(means)]).mean(0).add_(eps).rsqrt_()
    normed = torch.cat([span * scale for span, scale in zip(spans, scales, strict=True)], dim=1)
    return normed.mul_(gains.view(-1, mixer.head_dim)).bfloat16()


def clipped(heads: Tensor, mixer: AttentionSpec) -> Tensor:
    return heads if mixer.clip is None else heads.clamp(-mixer.clip, mixer.clip)
