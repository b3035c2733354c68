"""The shapes that the kernel cannot run. The torch backend has none of these limits."""

from dataclasses import replace

from legato.checkpoint.spec import ModelSpec
from legato.plan.abi import SLOT_BYTES
from legato.plan.layout import padded
from legato.plan.program import HOPPER_SHARED_BYTES
from legato.plan.shared_memory import MIN_SLOTS, fixed_bytes, input_bytes

HEAD_DIMS = (64, 128)
MAX_QUERY_GROUP = 8


def kernel_refusal(spec: ModelSpec) -> str | None:
    """Why the kernel cannot run this model, or None if it can."""
    mixer = spec.layers[0].mixer
    if any(replace(layer.mixer, window=mixer.window) != mixer for layer in spec.layers):
        return "the kernel needs the same attention heads and RoPE in every layer"
    if mixer.head_dim not in HEAD_DIMS:
        return f"the kernel supports a head_dim of 64 or 128, not {mixer.head_dim}"
    if mixer.group > MAX_QUERY_GROUP:
        return f"the kernel supports up to {MAX_QUERY_GROUP} query heads for each KV head, not {mixer.group}"
    widest = padded(max(spec.hidden, mixer.q_width, *(layer.mlp.width for layer in spec.layers)))
    if (
        fixed_bytes(spec, input_bytes(widest), padded(spec.hidden)) + MIN_SLOTS * SLOT_BYTES
        > HOPPER_SHARED_BYTES
    ):
        return f"an activation {widest} wide leaves the kernel no shared memory for weights"
    return None
