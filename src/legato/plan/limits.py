"""The models and batches that the kernel cannot run. The torch backend has none of these limits."""

import ctypes

from legato.model.spec import ModelSpec
from legato.plan.abi import BLOCK_ROWS, NARROW_ROWS, WIDTHS, build_arguments, is_wide
from legato.plan.drafts import draft_refusal
from legato.plan.layout import padded
from legato.plan.ops import first_stages
from legato.plan.program import Machine
from legato.plan.shared_memory import MIN_SLOTS, budget, staged_columns
from legato.plan.stage import refusal

_MAX_PARAMETER_BYTES = 32_764  # of a kernel, since CUDA 12.1
_ONE_SM = Machine(1)  # of Hopper. What fits there fits on any number.


def kernel_refusal(spec: ModelSpec, machine: Machine = _ONE_SM) -> str | None:
    """Why the kernel cannot run this model, or None if it can."""
    if reason := draft_refusal(spec):
        return reason
    stages = first_stages(spec)
    if reason := refusal(stages):
        return reason
    rows = _residual_rows(spec, machine)
    if budget(stages, 1, rows, machine.shared_bytes, False, machine.slot_bytes).slots < MIN_SLOTS:
        return (
            f"an activation {staged_columns(stages, 1)} wide leaves the kernel no shared memory for weights"
        )
    return None


def width_refusal(spec: ModelSpec, machine: Machine, width: int, launch_ranks: int = 1) -> str | None:
    """Why no pass has so many rows, with or without drafts. `launch_ranks` share one launch."""
    if is_wide(width) and not machine.architecture.has_tma:
        return f"{width} rows need more registers than a thread has before Hopper"
    if launch_ranks * ctypes.sizeof(build_arguments(width)) > _MAX_PARAMETER_BYTES:
        return f"the arguments of {width} rows for {launch_ranks} ranks on one GPU do not fit a launch"
    rows, available = _residual_rows(spec, machine), machine.shared_bytes
    if budget(first_stages(spec), width, rows, available, width > 1, machine.slot_bytes).slots < MIN_SLOTS:
        return f"{width} rows on {machine.workers} SMs leave no room for weights in their shared memory"
    return None


def widest(spec: ModelSpec, machine: Machine, launch_ranks: int = 1) -> int:
    """The most rows of a pass, or 0. Further sequences take turns."""
    return max((each for each in WIDTHS if not width_refusal(spec, machine, each, launch_ranks)), default=0)


def head_width(spec: ModelSpec, machine: Machine) -> int:
    """That of the build for first tokens. Few prompts end together, so it is never wide."""
    return min(widest(spec, machine), NARROW_ROWS)


def _residual_rows(spec: ModelSpec, machine: Machine) -> int:
    return BLOCK_ROWS * -(-padded(spec.hidden) // BLOCK_ROWS // machine.workers)
