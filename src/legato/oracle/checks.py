"""The checks of a verification. Each returns an Outcome, or raises if the kernel cannot go on."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.select import BackendChoice
from legato.checkpoint.checkpoint import Checkpoint
from legato.errors import KernelError
from legato.oracle.coverage import Coverage, describe_run, stress_variants
from legato.oracle.departure import departure_from_plain, departure_from_reference
from legato.oracle.reference import Reference
from legato.oracle.report import Departure, Outcome, Status
from legato.oracle.sampling_check import check_sampling
from legato.oracle.subject import Subject
from legato.oracle.tolerance import Comparison, differing_bits, first_true
from legato.plan.check.checker import check
from legato.plan.limits import kernel_refusal

STATIC_CHECK = "static check"
_NO_KERNEL = Outcome(Status.NOT_APPLICABLE, "the torch backend runs no kernel")


class Checks:
    """Iterates over names and checks. Run them in that order: the later use the earlier ones' logits."""

    def __init__(
        self, checkpoint: Checkpoint, choice: BackendChoice, options: KernelOptions, coverage: Coverage
    ) -> None:
        token_ids = random.Random(0).choices(range(checkpoint.spec.vocab), k=coverage.length)
        self._open = partial(Subject, checkpoint, choice, options, token_ids)
        self._reference = Reference(checkpoint, torch.device(choice.device), token_ids)
        self._backend = choice.name
        self._coverage = coverage
        self._plain: dict[range, Tensor] = {}

    def __iter__(self) -> Iterator[tuple[str, Callable[[], Outcome]]]:
        yield "build", self._build
        yield STATIC_CHECK, self._static_check
        for run in self._coverage.runs:
            name = "after prefill" if run.start else "decode alone"
            yield f"{name}, {describe_run(run)}", partial(self._accuracy, run)
        yield "top-1", self._top1
        yield "sampling", lambda: check_sampling(self._subject, self._coverage.sampled)
        yield "repetition", self._repetition
        yield "stress", self._stress

    def _build(self) -> Outcome:
        self._subject = self._open()
        if self._backend == "torch":
            return _NO_KERNEL
        return Outcome(Status.PASSED, f"compiled for {self._subject.backend.program.machine.workers} SMs")

    def _static_check(self) -> Outcome:
        program = self._subject.backend.program
        if refusal := kernel_refusal(program.spec):
            return Outcome(Status.NOT_APPLICABLE, refusal)
        proof = check(program)
        return Outcome(Status.PASSED, f"{proof.tasks:,} tasks and {proof.waits:,} waits are safe")

    def _accuracy(self, run: range) -> Outcome:
        self._plain[run] = self._subject.logits(run)
        comparison = self._compare(run)
        figures = comparison.figures()
        detail = "error: median {median:.1e} (bf16 {bf16_median:.1e}), max {maximum:.1e} ({bf16_maximum:.1e})"
        outcome = Outcome(Status.PASSED, detail.format(**figures), figures)
        if (row := comparison.first_beyond_tolerance()) is None:
            return outcome
        return _fail(
            outcome, lambda: departure_from_reference(self._subject, self._reference, run[: row + 1])
        )

    def _top1(self) -> Outcome:
        comparisons = {run: self._compare(run) for run in self._coverage.runs}
        figures: dict[str, float] = {
            "positions": sum(map(len, comparisons)),
            "matches": sum(each.top1_matches(each.ours) for each in comparisons.values()),
            "bf16_matches": sum(each.top1_matches(each.bf16) for each in comparisons.values()),
        }
        detail = "{matches} of {positions} agree (bf16 {bf16_matches})".format(**figures)
        for run, comparison in comparisons.items():
            if (row := comparison.first_wrong_top1()) is not None:
                return Outcome(Status.FAILED, f"{detail}; position {run[row]} is no near tie", figures)
        return Outcome(Status.PASSED, detail, figures)

    def _repetition(self) -> Outcome:
        self._subject.move_pages()
        for relaunch, how in ((False, "on a rerun"), (True, "across a relaunch")):
            if failure := self._rerun(self._subject.options, how, relaunch):
                return failure
        return Outcome(Status.PASSED, "the same bits on other pages, and across a relaunch")

    def _stress(self) -> Outcome:
        if self._backend == "torch":
            return _NO_KERNEL
        workers = self._subject.backend.program.machine.workers
        variants = stress_variants(self._subject.options, self._backend, workers)
        for variant in variants:
            how = f"with schedule {variant.schedule_seed} on {variant.num_sms or workers} SMs"
            how += " and delays" * variant.jitter
            try:
                if failure := self._rerun(variant, how):
                    return failure
            except KernelError as error:
                raise KernelError(f"{how}: {error}") from error
        counts = ", ".join(map(str, sorted({variant.num_sms or workers for variant in variants})))
        others = f", and under {len(variants)} schedules on {counts} SMs" * (len(variants) > 1)
        return Outcome(Status.PASSED, f"the same bits with delays injected{others}")

    def _rerun(self, variant: KernelOptions, how: str, relaunch: bool = False) -> Outcome | None:
        """A failure, unless every run after a prefill gives the plain one's bits again."""
        for run, _ in product(self._coverage.after_prefill, range(self._coverage.repeats)):
            row = first_true(differing_bits(self._subject.logits(run, variant, relaunch), self._plain[run]))
            if row is not None:
                outcome = Outcome(Status.FAILED, f"the bits at position {run[row]} differ {how}")
                return _fail(outcome, partial(departure_from_plain, self._subject, variant, run[: row + 1]))
        return None

    def _compare(self, run: range) -> Comparison:
        return Comparison(self._plain[run], *self._expected[run])

    @cached_property
    def _expected(self) -> dict[range, tuple[Tensor, Tensor]]:
        """Each run's logits in float32 and in bf16. One pass over the weights serves all runs."""
        runs = self._coverage.runs
        positions = [position for run in runs for position in run]
        exact, bf16 = (
            self._reference.logits(positions, dtype).split_with_sizes([len(run) for run in runs])
            for dtype in (torch.float32, torch.bfloat16)
        )
        if not all(logits.isfinite().all() for logits in (*exact, *bf16)):
            raise KernelError("transformers' own logits are not finite: check the weights")
        return dict(zip(runs, zip(exact, bf16, strict=True), strict=True))


def _fail(outcome: Outcome, find_departure: Callable[[], Departure | None]) -> Outcome:
    try:
        departure = find_departure()
        note = "" if departure else "; no one op departs in a replay"
    except KernelError as error:
        departure, note = None, f"; a replay failed: {error}"
    return replace(outcome, status=Status.FAILED, detail=outcome.detail + note, departure=departure)
