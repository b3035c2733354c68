"""Attention in `torch.library`: each op's choice of kernel or fallback, its shapes and its gradient."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from legato.errors import InputError
from legato.jit.launch import architecture_of
from legato.jit.tensor_map import ALIGNMENT
from legato.ops import attention_backward, attention_kernel, attention_torch
from legato.ops.attention_backward import Attended
from legato.ops.attention_kernel import MOST_POSITIONS, Packing, Pages, Window
from legato.ops.attention_variant import HEAD_DIMS
from legato.ops.fallback import runs_kernel


@torch.library.custom_op("legato::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    scale: float,
    left: int,
    right: int,
    wants_lse: bool,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    """Packed sequences are a batch of one, and the sinks are float32."""
    attend = attention_kernel.attend_plain if _on_kernel(q, k) else attention_torch.attend_plain
    lse, packing = _new_lse(q, wants_lse), _packing(query_starts, key_starts)
    return attend(q, k, v, scale, Window(left, right), lse if wants_lse else None, sinks, packing), lse


@_attention.register_fake
def _(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, wants_lse, _deterministic = others
    return q.new_empty(q.shape), _new_lse(q, wants_lse)


@torch.library.custom_op("legato::attention_backward", mutates_args=())
def _attention_backward(
    output_grads: Tensor,
    lse_grads: Tensor | None,
    outputs: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    scale: float,
    left: int,
    right: int,
    deterministic: bool,
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`, and of the sinks if there are any."""
    if lse.numel() * q.shape[-1] != q.numel():  # under vmap or an export, the forward pass saw no need of it
        _, lse = _attention(q, k, v, sinks, query_starts, key_starts, scale, left, right, True, deterministic)
    packing = _packing(query_starts, key_starts)
    attended = Attended(q, k, v, sinks, packing, scale, Window(left, right), outputs, lse)
    if not _on_kernel(q, k) or not runs_kernel("attention's gradient", q.device, gradient_refusal(q.device)):
        return attention_torch.gradients(attended, output_grads, lse_grads)
    ordered = deterministic or torch.are_deterministic_algorithms_enabled()
    return attention_backward.gradients(attended, output_grads, lse_grads, ordered)


@_attention_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[4:8] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, scale, left, right, _, deterministic = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.options = scale, left, right, deterministic
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_grads: Tensor | None, lse_grads: Tensor | None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors  # a checkpoint gives them only once
    if output_grads is None:
        output_grads = torch.zeros_like(saved[0])
    grads = _attention_backward(output_grads, lse_grads, *saved, *ctx.options)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _refuse_second_gradient(ctx: Any, grads: list[Tensor]) -> NoReturn:
    raise InputError("legato.ops.attention has no second derivative")


_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_autograd(_refuse_second_gradient)


@torch.library.custom_op("legato::paged_attention", mutates_args=())
def _paged_attention(
    q: Tensor,
    kv: Tensor,
    table: Tensor,
    query_starts: Tensor,
    key_counts: Tensor,
    scale: float,
    left: int,
    right: int,
    wants_lse: bool,
) -> tuple[Tensor, Tensor]:
    if not kv.is_contiguous() or kv.data_ptr() % ALIGNMENT:
        raise InputError(f"kv_pages is read in place, so it must be contiguous and {ALIGNMENT}-byte aligned")
    pages, lse = Pages(kv, table, query_starts, key_counts), _new_lse(q, wants_lse)
    if q.numel() == 0:  # the fallback would wait for the GPU
        return q.new_empty(q.shape), lse
    on_kernel = runs_kernel("paged_attention", q.device, _refusal(q, 0) if len(kv) else "kv_pages is empty")
    attend = attention_kernel.attend_paged if on_kernel else attention_torch.attend_paged
    return attend(q, pages, scale, Window(left, right), lse if wants_lse else None), lse


@_paged_attention.register_fake
def _(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, wants_lse = others
    return q.new_empty(q.shape), _new_lse(q, wants_lse)


def _refuse_gradient(ctx: Any, *grads: Tensor) -> NoReturn:
    raise InputError(
        "legato.ops.paged_attention has no gradient, since its keys and values are a cache. Call it under "
        "torch.no_grad(), or train with legato.ops.attention, which takes packed sequences too"
    )


_paged_attention.register_autograd(_refuse_gradient)


def _packing(query_starts: Tensor | None, key_starts: Tensor | None) -> Packing | None:
    if query_starts is None or key_starts is None:
        return None
    return Packing(query_starts.contiguous(), key_starts.contiguous())


def _on_kernel(q: Tensor, k: Tensor) -> bool:
    return bool(q.numel() and k.numel()) and runs_kernel("attention", q.device, _refusal(q, k.shape[1]))


def gradient_refusal(device: torch.device) -> str | None:
    return None if architecture_of(device).has_wgmma else "the backward kernel needs a Hopper GPU"


def _new_lse(q: Tensor, wanted: bool) -> Tensor:
    *batch, queries, heads, _ = q.shape
    return q.new_empty((*batch, heads, queries) if wanted else (0,), dtype=torch.float32)


def _refusal(q: Tensor, keys: int) -> str | None:
    if max(q.shape[-3], keys) > MOST_POSITIONS:
        return f"the kernel takes at most {MOST_POSITIONS:,} positions"
    return input_refusal(q.dtype, q.shape[-1])


def input_refusal(dtype: torch.dtype, head_dim: int) -> str | None:
    if dtype != torch.bfloat16:
        return f"the kernel takes torch.bfloat16, not {dtype}"
    if head_dim not in HEAD_DIMS:
        return f"the kernel takes a head_dim of 64, 128 or 256, not {head_dim}"
    return None
