"""`legato.ops.attention` and `legato.ops.paged_attention`, and the checks of their arguments."""

import math

import torch
from torch import Tensor

import legato.ops.attention_library  # noqa: F401 (it registers the torch ops)
from legato.errors import InputError
from legato.ops.fallback import DTYPES, refuse_tangents
from legato.ops.kv_cache import require_pages


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    return_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Differentiable attention, with flash-attn's layout and conventions.

    `q` is [batch, queries, heads, head_dim], and `k` and `v` are [batch, keys, kv_heads, head_dim]. The last
    query is level with the last key. Each sees `window_size` keys to its left and right, where -1 is all,
    and none to its right if `causal`. A query that sees no key gives zeros. `sinks` holds a logit for each
    head, which takes its share of the softmax and has no value.

    Packed sequences have no batch dimension. Sequence i has rows `cu_seqlens_q[i]` up to
    `cu_seqlens_q[i + 1]` of `q`, and likewise of `k` and `v`. Rows after the last sequence give zeros.

    Returns outputs shaped as `q`, and with `return_lse` the float32 [batch, heads, queries] log-sum-exp too.
    Unless `deterministic`, the last bits of the gradient of `q` may differ from run to run.
    """
    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    batch = () if is_packed else ("batch",)
    _require_dims("q", q, *batch, "queries", "heads", "head_dim")
    _require_dims("k", k, *batch, "keys", "kv_heads", "head_dim")
    if v.shape != k.shape or k.shape[:-3] != q.shape[:-3]:
        raise InputError(
            "k and v must have one shape, and the batch of q; "
            f"q is {_shape(q)}, k {_shape(k)} and v {_shape(v)}"
        )
    _require_match(q, "k", k, kv_heads=k.shape[-2])
    _require_match(q, "v", v, kv_heads=v.shape[-2])
    if is_packed:
        _require_packing(q, cu_seqlens_q, cu_seqlens_k)
        q, k, v = q[None], k[None], v[None]
    if sinks is not None:
        _require_sinks(q, sinks)
        sinks = sinks.float()
    scale, (left, right) = _scale(softmax_scale, q), _window(window_size, causal)
    refuse_tangents("attention", q, k, v, sinks)
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    outputs, lse = torch.ops.legato.attention(
        q, k, v, sinks, cu_seqlens_q, cu_seqlens_k, scale, left, right, return_lse or trains, deterministic
    )
    if is_packed:
        outputs, lse = outputs.squeeze(0), lse.squeeze(0)
    return (outputs, lse) if return_lse else outputs


def paged_attention(
    q: Tensor,
    kv_pages: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` for sequences of any lengths, whose keys and values it reads in place from KV pages.

    `q` is [queries, heads, head_dim]. Sequence i has rows `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`,
    and the first `seqlens_k[i]` positions of the pages `page_table[i]`. All three are int32, and are read on
    the device. Rows after the last sequence give zeros. `write_pages` fills `kv_pages`.

    The log-sum-exp is [heads, queries]. There is no gradient.
    """
    _require_dims("q", q, "queries", "heads", "head_dim")
    _require_dims("page_table", page_table, "sequences", "pages")
    require_pages(kv_pages)
    _require_match(q, "kv_pages", kv_pages, kv_heads=kv_pages.shape[1])
    sequences = page_table.shape[0]
    _require_integers(q, "page_table", page_table, page_table.shape)
    _require_integers(q, "cu_seqlens_q", cu_seqlens_q, (sequences + 1,))
    _require_integers(q, "seqlens_k", seqlens_k, (sequences,))
    scale, (left, right) = _scale(softmax_scale, q), _window(window_size, causal)
    refuse_tangents("paged_attention", q, kv_pages)
    pages = kv_pages, page_table, cu_seqlens_q, seqlens_k
    outputs, lse = torch.ops.legato.paged_attention(q, *pages, scale, left, right, return_lse)
    return (outputs, lse) if return_lse else outputs


def _require_dims(name: str, tensor: Tensor, *dims: str) -> None:
    if tensor.dim() != len(dims):
        raise InputError(f"{name} must be [{', '.join(dims)}], not {_shape(tensor)}")


def _require_match(q: Tensor, name: str, other: Tensor, kv_heads: int) -> None:
    if q.dtype not in DTYPES or other.dtype != q.dtype:
        raise InputError(
            f"q and {name} must both be bfloat16, float16 or float32, not {q.dtype} and {other.dtype}"
        )
    if other.device != q.device:
        raise InputError(f"q is on {q.device}, but {name} is on {other.device}")
    if other.shape[-1] != q.shape[-1] or q.shape[-1] == 0:
        raise InputError(f"q and {name} need one positive head_dim, not {q.shape[-1]} and {other.shape[-1]}")
    if kv_heads == 0 or q.shape[-2] % kv_heads:
        raise InputError(f"the {q.shape[-2]} heads of q must be a multiple of the {kv_heads} of {name}")


def _require_integers(q: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype != torch.int32 or tensor.device != q.device or tensor.shape != shape:
        raise InputError(
            f"{name} must be torch.int32 {list(shape)} on {q.device}, "
            f"not {tensor.dtype} {_shape(tensor)} on {tensor.device}"
        )


def _require_packing(q: Tensor, query_starts: Tensor | None, key_starts: Tensor | None) -> None:
    if query_starts is None or key_starts is None:
        raise InputError("packed sequences need both cu_seqlens_q and cu_seqlens_k")
    _require_dims("cu_seqlens_q", query_starts, "sequences + 1")
    for name, starts in ("cu_seqlens_q", query_starts), ("cu_seqlens_k", key_starts):
        _require_integers(q, name, starts, (max(query_starts.shape[0], 1),))


def _require_sinks(q: Tensor, sinks: Tensor) -> None:
    if sinks.dtype not in DTYPES or sinks.device != q.device or sinks.shape != q.shape[-2:-1]:
        raise InputError(
            f"sinks must be a float for each of the {q.shape[-2]} heads on {q.device}, "
            f"not {sinks.dtype} {_shape(sinks)} on {sinks.device}"
        )


def _scale(softmax_scale: float | None, q: Tensor) -> float:
    if softmax_scale is None:
        return 1 / math.sqrt(q.shape[-1])
    if isinstance(softmax_scale, Tensor) and softmax_scale.requires_grad and torch.is_grad_enabled():
        raise InputError("softmax_scale gets no gradient. To learn a scale, multiply q by it")
    if not 0 < softmax_scale < math.inf:
        raise InputError(f"softmax_scale must be positive and finite, not {softmax_scale}")
    return softmax_scale


def _window(window_size: tuple[int, int], causal: bool) -> tuple[int, int]:
    if isinstance(causal, float):  # flash-attn has a dropout rate in this place
        raise InputError(f"causal must be True or False, not {causal}")
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(isinstance(side, int) and side >= -1 for side in window_size):
        raise InputError(f"window_size must be (left, right), each a count of keys or -1, not {window_size}")
    return window_size[0], 0 if causal else window_size[1]


def _shape(tensor: Tensor) -> list[int]:
    return list(tensor.shape)
