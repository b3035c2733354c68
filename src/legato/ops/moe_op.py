"""`legato.ops.moe`: its checks, its fallback, and its place in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from legato.errors import InputError
from legato.jit.tensor_map import ALIGNMENT, is_mappable
from legato.ops.fallback import DTYPES, refuse_capture, refuse_tangents, runs_kernel, without_autocast
from legato.ops.kv_cache import PIECE_ELEMENTS
from legato.ops.moe_kernel import MOST_CHOICES, MOST_VALUES, mix_rows
from legato.ops.moe_variant import Variant
from legato.plan.ops.route import MAX_EXPERTS, MAX_TOP_K


def moe(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """A layer of SwiGLU experts: for each token, the weighted sum of the experts that it chose.

    `x` is [tokens, hidden], and `expert_ids` and `expert_weights` are [tokens, top_k]. An id that names no
    expert, such as -1, adds nothing. The matrices are as transformers holds them: `gate_up` is
    [experts, 2 * intermediate, hidden] with the gates first, and `down` is [experts, hidden, intermediate].

    Returns a tensor shaped as `x`.
    """
    if x.dim() != 2:
        raise InputError(f"x must be [tokens, hidden], not {list(x.shape)}")
    if expert_ids.dim() != 2 or expert_ids.shape[0] != x.shape[0] or expert_weights.shape != expert_ids.shape:
        raise InputError(
            f"expert_ids and expert_weights must both be [{x.shape[0]} tokens, top_k], "
            f"not {list(expert_ids.shape)} and {list(expert_weights.shape)}"
        )
    if down.dim() != 3 or down.shape[1] != x.shape[1] or 0 in down.shape:
        raise InputError(f"down must be [experts, {x.shape[1]} hidden, intermediate], not {list(down.shape)}")
    experts, hidden, intermediate = down.shape
    if gate_up.shape != (experts, 2 * intermediate, hidden):
        raise InputError(
            f"gate_up must be [experts, 2 * intermediate, hidden], "
            f"which down makes {[experts, 2 * intermediate, hidden]}, not {list(gate_up.shape)}"
        )
    _require(x, "x", x, *DTYPES)
    _require(x, "expert_ids", expert_ids, torch.int32, torch.int64)
    _require(x, "expert_weights", expert_weights, torch.float32, x.dtype)
    _require(x, "gate_up", gate_up, x.dtype)
    _require(x, "down", down, x.dtype)
    refuse_tangents("moe", x, expert_weights, gate_up, down)
    outputs: Tensor = torch.ops.legato.moe(x, expert_ids, expert_weights, gate_up, down)
    return outputs


@torch.library.custom_op("legato::moe", mutates_args=())
def _moe(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    if expert_ids.numel() == 0:
        return x.new_zeros(x.shape)
    if runs_kernel("moe", x.device, _refusal(expert_ids, gate_up, down)):
        return mix_rows(x, expert_ids, expert_weights, gate_up, down, Variant())
    refuse_capture("moe", x.device)
    with without_autocast(x.device):
        return _mix_in_torch(x, expert_ids, expert_weights, gate_up, down)


@_moe.register_fake
def _(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _mix_in_torch(x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """One expert at a time. The host must learn each group's size."""
    terms = x.new_zeros(*expert_ids.shape, x.shape[1])
    is_named = (expert_ids >= 0) & (expert_ids < len(down))
    for expert in expert_ids[is_named].unique().tolist():  # type: ignore[no-untyped-call]
        tokens, slots = torch.where(expert_ids == expert)
        gates, ups = F.linear(x[tokens], gate_up[expert]).float().chunk(2, dim=1)
        terms[tokens, slots] = F.linear((F.silu(gates) * ups).to(x.dtype), down[expert])
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for term, weight in zip(terms.unbind(1), weights.float().where(is_named, 0).unbind(1), strict=True):
        total += term * weight[:, None]
    return total.to(x.dtype)


def _refusal(expert_ids: Tensor, gate_up: Tensor, down: Tensor) -> str | None:
    (experts, hidden, intermediate), top_k = down.shape, expert_ids.shape[1]
    if down.dtype != torch.bfloat16:
        return f"the kernel takes torch.bfloat16, not {down.dtype}"
    if hidden % PIECE_ELEMENTS or intermediate % PIECE_ELEMENTS:
        return f"the kernel's sizes are multiples of {PIECE_ELEMENTS}, not {hidden} and {intermediate}"
    if experts > MAX_EXPERTS or top_k > MAX_TOP_K:
        return f"the kernel takes up to {MAX_TOP_K} of {MAX_EXPERTS} experts, not {top_k} of {experts}"
    if not (is_mappable(gate_up) and is_mappable(down)):
        return f"the kernel reads the matrices in place, from dense rows that are {ALIGNMENT}-byte aligned"
    most = min(MOST_CHOICES, MOST_VALUES // max(hidden, intermediate))
    if expert_ids.numel() > most:
        return f"the kernel takes at most {most // top_k:,} tokens of this shape"
    return None


def _require(x: Tensor, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise InputError(f"{name} must be {allowed}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise InputError(f"x is on {x.device}, but {name} is on {tensor.device}")
