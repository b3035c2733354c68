"""Replays a run that went wrong, to find the first op whose output departs."""

import torch

from legato.backends.kernel_options import KernelOptions
from legato.oracle.reference import Reference
from legato.oracle.report import Departure
from legato.oracle.subject import Subject
from legato.oracle.tolerance import MAXIMUM_ALLOWANCE, differing_bits, relative_errors
from legato.plan.abi import SPAN_POSITIONS, Op

_YARDSTICK_POSITIONS = 16


def departure_from_reference(subject: Subject, reference: Reference, run: range) -> Departure | None:
    """In the run's last step, the first op that errs by more than the logits may, relative to bf16."""
    nearby = range(run.stop)[-_YARDSTICK_POSITIONS:]
    head = len(subject.backend.program.spec.layers), Op.HEAD
    exact, bf16 = (
        reference.activations(nearby, dtype) | {head: reference.logits(nearby, dtype)}
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = subject.activations(run)
    for place, wanted in exact.items():
        error = relative_errors(ours[place][: wanted.shape[1]], wanted[-1])
        usual = relative_errors(bf16[place], wanted).max()
        if error > MAXIMUM_ALLOWANCE * usual:
            return _departure(subject, run, *place, f"error {error:.1e}, against {usual:.1e} in bf16")
    return None


def departure_from_plain(subject: Subject, variant: KernelOptions, run: range) -> Departure | None:
    """In the run's last step, the first op whose bits differ between the plain build and `variant`."""
    plain, varied = subject.activations(run), subject.activations(run, variant)
    for place, wanted in plain.items():
        if differing_bits(varied[place], wanted):
            return _departure(subject, run, *place, "its bits differ")
    return None


def _departure(subject: Subject, run: range, layer: int, op: Op, evidence: str) -> Departure:
    ops, position = [op.name], run[-1]
    if op is Op.ATTEND:
        # The same output has passed through MERGE, or depends on cached KV that decode did not write.
        program = subject.backend.program
        oldest = max(0, position + 1 - (program.spec.layers[layer].mixer.window or position + 1))
        is_split = program.splits > 1 and oldest // SPAN_POSITIONS != position // SPAN_POSITIONS
        ops += [Op.MERGE.name] * (is_split and subject.backend.name != "torch")
        evidence += "; the prefill wrote its older KV" * (run.start > 0)
    return Departure(position, layer, tuple(ops), evidence)
