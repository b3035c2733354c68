"""The function that a layer of transformers calls for its attention."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from legato.errors import InputError
from legato.hf.layout import Layout, Sequences
from legato.hf.mask import Mask
from legato.ops.attention_library import gradient_refusal, input_refusal
from legato.ops.fallback import device_refusal

# A layer also passes on whatever the model was called with, so an unknown name cannot be refused.
REFUSED = {
    "dropout": "dropout. Set the config's attention dropout to 0",
    "softcap": "soft cap on the scores",
    "position_bias": "bias on the scores",
    "head_mask": "mask of heads",
    "sinks": "sink for each token",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "output_attentions": "attention weights to return",
    "read_index": "paged cache for continuous batching",
}

_log = logging.getLogger("legato")


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """For `AttentionInterface`: from [batch, heads, length, head_dim] to [batch, length, heads, head_dim]."""
    for name, meaning in REFUSED.items():
        if isinstance(given := options.get(name), Tensor) or given:
            raise InputError(f'attn_implementation="legato" cannot honour {name}: it has no {meaning}')
    layout = _layout(
        module, (query.shape[0], query.shape[2], key.shape[2]), query.device, attention_mask, options
    )
    if torch.is_autocast_enabled(query.device.type):  # as sdpa would
        query, key, value = (x.to(torch.get_autocast_dtype(x.device.type)) for x in (query, key, value))
    # sdpa has no sinks, which `s_aux` holds, so those take the op's own fallback.
    if s_aux is not None or _runs_kernel(
        query.device, query.dtype, int(query.shape[-1]), int(value.shape[-1])
    ):
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return layout.attend(q, k, v, scaling, s_aux), None
    seen, is_causal = layout.for_sdpa
    seen = None if seen is None else seen.to(query.device)
    return sdpa_attention_forward(module, query, key, value, seen, scaling=scaling, is_causal=is_causal)


def _layout(
    module: nn.Module,
    shape: tuple[int, int, int],
    device: torch.device,
    mask: Mask | Tensor | None,
    options: dict[str, Any],
) -> Layout:
    query_starts, key_starts = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    starts = None if query_starts is None or key_starts is None else (query_starts, key_starts)
    if starts is None and (query_starts is not None or key_starts is not None):
        raise InputError("packed sequences need both cu_seq_lens_q and cu_seq_lens_k")
    if isinstance(mask, Mask):
        if mask.layout.shape != shape:
            raise InputError(f"the mask is for a batch, queries and keys of {mask.layout.shape}, not {shape}")
        positions = options.get("position_ids")
        may_restart = mask.unsplit and positions is not None and positions.shape[1:] == shape[1:2]
        return mask.split(positions, starts) if may_restart or starts else mask.layout
    if mask is not None:
        raise InputError(
            'attn_implementation="legato" cannot honour a prepared mask. Pass a padding mask of '
            '[batch, length], or use attn_implementation="sdpa"'
        )
    # A model that makes no mask, such as a vision tower, says all in its options.
    is_causal, window = options.get("is_causal"), options.get("sliding_window")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    left, right = window if isinstance(window, tuple) else (-1 if window is None else window - 1,) * 2
    packing = (Sequences(starts[0].int()), Sequences(starts[1].int())) if starts else None
    return Layout(shape, device, (left, 0 if is_causal else right), packing)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _runs_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> bool:
    """A card with only the forward kernel would train far more slowly than by sdpa."""
    reason = device_refusal(device) or gradient_refusal(device) or input_refusal(dtype, head_dim)
    if not reason and value_dim != head_dim:
        reason = f"the kernel takes values as wide as the keys, not {value_dim} and {head_dim}"
    if reason:
        _announce(reason)
    return not reason


@functools.cache
def _announce(reason: str) -> None:
    _log.warning(f'attn_implementation="legato" takes torch\'s scaled_dot_product_attention: {reason}')
