"""The shapes that the kernel cannot run. The torch backend has none of these limits."""

from dataclasses import replace

from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.plan.abi import BLOCK_ROWS, WIDTHS
from legato.plan.layout import padded
from legato.plan.program import HOPPER_SHARED_BYTES, Machine
from legato.plan.shared_memory import MIN_SLOTS, budget, staged_columns

HEAD_DIMS = (64, 128)
MAX_QUERY_GROUP = 8
MAX_EXPERTS = 512
MAX_CHOSEN = 32  # ROUTE gives each a lane
MAX_VOCAB = 1 << 22  # SAMPLE's counts and masses must fit their fields


def kernel_refusal(spec: ModelSpec) -> str | None:
    """Why the kernel cannot run this model, or None if it can."""
    mixer, experts = spec.layers[0].mixer, spec.experts
    if any(replace(layer.mixer, window=mixer.window) != mixer for layer in spec.layers):
        return "the kernel needs the same attention heads and RoPE in every layer"
    if mixer.head_dim not in HEAD_DIMS:
        return f"the kernel supports a head_dim of 64 or 128, not {mixer.head_dim}"
    if mixer.group > MAX_QUERY_GROUP:
        return f"the kernel supports up to {MAX_QUERY_GROUP} query heads for each KV head, not {mixer.group}"
    if spec.vocab > MAX_VOCAB:
        return f"the kernel supports a vocabulary of up to {MAX_VOCAB}, not {spec.vocab}"
    if any(isinstance(layer.mlp, ExpertsSpec) and layer.mlp != experts for layer in spec.layers):
        return "the kernel needs the same experts in every layer that has any"
    if experts and (experts.count > MAX_EXPERTS or experts.chosen > MAX_CHOSEN):
        most = f"{MAX_CHOSEN} of {MAX_EXPERTS}"
        return f"the kernel chooses up to {most} experts, not {experts.chosen} of {experts.count}"
    if budget(spec, 1, padded(spec.hidden), HOPPER_SHARED_BYTES).slots < MIN_SLOTS:
        return f"an activation {staged_columns(spec, 1)} wide leaves the kernel no shared memory for weights"
    return None


def widest(spec: ModelSpec, machine: Machine) -> int:
    """The widest batch that fits shared memory. On very few SMs, the residual streams crowd out the ring."""
    residual_rows = BLOCK_ROWS * -(-padded(spec.hidden) // BLOCK_ROWS // machine.workers)
    budgets = {w: budget(spec, w, residual_rows, machine.shared_bytes, speculative=w > 1) for w in WIDTHS}
    return max((width for width, shared in budgets.items() if shared.slots >= MIN_SLOTS), default=0)
