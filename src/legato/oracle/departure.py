"""Replays a run that went wrong, to find the first op whose output departs."""

from collections.abc import Callable
from dataclasses import replace

from legato.errors import KernelError
from legato.oracle.reference import Question, Reference
from legato.oracle.report import Departure, Outcome, Status
from legato.oracle.routing_check import usable_routes
from legato.oracle.subject import Subject
from legato.oracle.taps import Activations
from legato.oracle.tolerance import MAXIMUM_ALLOWANCE, differing_bits, relative_errors
from legato.plan.abi import SPAN_POSITIONS, SUM_AFTER, Op

_YARDSTICK_POSITIONS = 16


def departure_from_reference(subject: Subject, reference: Reference, run: range) -> Departure | None:
    """In the run's last step, the first op that errs by more than the logits may, relative to bf16."""
    ours = subject.activations(run)
    nearby = range(run.stop)[-_YARDSTICK_POSITIONS:]
    (answers,) = reference.answer([Question(nearby, usable_routes(subject.routes(run)), every_op=True)])
    head = len(subject.spec.layers), Op.HEAD
    exact, bf16 = (answer.activations | {head: answer.logits} for answer in answers)
    for place, wanted in exact.items():
        error = relative_errors(ours[place][:, : wanted.shape[1]], wanted[-1]).max()
        usual = relative_errors(bf16[place], wanted).max()
        if error > MAXIMUM_ALLOWANCE * usual:
            return _departure(subject, run, *place, f"error {error:.1e}, against {usual:.1e} in bf16")
    return None


def departure_in_bits(
    subject: Subject, run: range, plain: Activations, varied: Activations
) -> Departure | None:
    """The first op whose bits differ between two replays of the run's last step."""
    for place, wanted in plain.items():
        if differing_bits(varied[place], wanted).any():
            return _departure(subject, run, *place, "its bits differ")
    return None


def failed(outcome: Outcome, find_departure: Callable[[], Departure | None]) -> Outcome:
    """`outcome` as a failure, with whatever a replay finds."""
    try:
        departure = find_departure()
        note = "" if departure else "; no one op departs in a replay"
    except KernelError as error:
        departure, note = None, f"; a replay failed: {error}"
    return replace(outcome, status=Status.FAILED, detail=outcome.detail + note, departure=departure)


def _departure(subject: Subject, run: range, layer: int, op: Op, evidence: str) -> Departure:
    ops, position = [op.name], run[-1]
    if op is Op.EXPERT_GATE_UP:
        ops.append(Op.ROUTE.name)  # whose weights are in the same output
    if op in SUM_AFTER and subject.backend.group.size > 1:
        ops.append(SUM_AFTER[op].name)  # only the sum of the ranks' terms is kept
    if op is Op.ATTEND:
        # The same output has passed through MERGE, or depends on cached KV that decode did not write.
        program = subject.backend.program
        oldest = max(0, position + 1 - (program.spec.layers[layer].mixer.window or position + 1))
        is_split = program.splits > 1 and oldest // SPAN_POSITIONS != position // SPAN_POSITIONS
        ops += [Op.MERGE.name] * (is_split and subject.backend.name != "torch")
        evidence += "; the prefill wrote its older KV" * (run.start > 0)
    return Departure(position, layer, tuple(ops), evidence)
