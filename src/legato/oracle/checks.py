"""The checks of a verification. Each returns an Outcome, or raises if the kernel cannot go on."""

import gc
import random
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from legato.backends.choice import BackendChoice
from legato.backends.cuda import CudaBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.backend import KernelBackend
from legato.checkpoint.checkpoint import Checkpoint
from legato.distributed.group import Group
from legato.engine.memory import fit_context
from legato.errors import DeviceError, KernelError
from legato.jit.compiler import Cubin
from legato.oracle.batch_check import Batches
from legato.oracle.coverage import Coverage, Drafts, describe_run, stress_variants
from legato.oracle.divergence import measure_divergence
from legato.oracle.first_mismatch import failed, mismatch_in_bits, mismatch_with_reference
from legato.oracle.first_token_check import check_first_tokens
from legato.oracle.kv_check import check_kv_codes
from legato.oracle.precompile import start_compiling
from legato.oracle.reference import Answers, Question, Reference
from legato.oracle.reference_kv import KvCodes
from legato.oracle.report import FirstMismatch, Outcome, Status
from legato.oracle.routing_check import Routes, check_routing, usable_routes
from legato.oracle.sampling_check import check_sampling
from legato.oracle.speculation_check import check_speculation
from legato.oracle.tolerance import Comparison, describe_errors, differing_bits, first_true
from legato.oracle.under_test import BackendUnderTest
from legato.plan.abi import NARROW_ROWS, WIDTHS
from legato.plan.check.checker import check
from legato.plan.limits import kernel_refusal
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

STATIC_CHECK = "static check"
_NO_KERNEL = Outcome(Status.NOT_APPLICABLE, "the torch backend runs no kernel")


class _Result(NamedTuple):
    logits: Tensor
    routes: Routes | None
    kv_codes: KvCodes


class Checks:
    """Iterates over names and checks. Run them in that order: the later use the earlier ones' logits."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        original: Checkpoint,
        choice: BackendChoice,
        options: KernelOptions,
        coverage: Coverage,
    ) -> None:
        """`checkpoint` is `original` with the quantization to judge."""
        token_ids = random.Random(0).choices(range(checkpoint.spec.vocab), k=coverage.length)
        self._load = partial(BackendUnderTest, choice=choice, options=options, token_ids=token_ids)
        self._reference = Reference(checkpoint, torch.device(choice.device), token_ids)
        self._choice, self._backend = choice, choice.name
        self._coverage = coverage
        self._checkpoint = checkpoint
        self._original = original
        self._builds: list[Future[Cubin]] = []
        self._group = Group()  # of the model that is loaded
        self._sms = "SMs" + " a rank" * (choice.split.ranks > 1)

    def __iter__(self) -> Iterator[tuple[str, Callable[[], Outcome]]]:
        yield "build", self._build
        yield STATIC_CHECK, self._static_check
        for run in self._coverage.runs:
            name = "after prefill" if run.start else "decode alone"
            yield f"{name}, {describe_run(run)}", partial(self._accuracy, run)
        if self._checkpoint.spec.fp8_kv:
            yield "KV codes", self._kv_codes
        yield "top-1", self._top1
        if self._checkpoint.spec.experts:
            yield "routing", self._routing
        if self._choice.split.ranks > 1:
            yield "ranks agree", self._agreement
        yield "sampling", lambda: check_sampling(self._tested, self._coverage.sampled)
        yield "first token", self._first_token
        yield "repetition", self._repetition
        for size in self._coverage.batch_sizes:
            yield f"batch of {size}", partial(self._batch, size)
        yield "stress", self._stress
        for shape in self._coverage.speculations:
            yield f"speculation, {shape.seqs} x {shape.drafts}", partial(self._speculation, shape)
        rounds_weights = self._checkpoint.quantization != self._original.quantization
        if (self._checkpoint.schemes and rounds_weights) or self._checkpoint.spec.fp8_kv:
            yield "divergence from bf16", self._divergence
        if self._checkpoint.quantization == "lossless":
            yield "lossless", self._lossless  # last, as it unloads the backend under test

    @property
    def lost_a_rank(self) -> bool:
        return self._group.failure is not None

    def close(self) -> None:
        self._group.close()

    def _open(self, checkpoint: Checkpoint) -> BackendUnderTest:
        tested = self._load(checkpoint)
        self._group = tested.backend.group
        return tested

    @property
    def _machine(self) -> Machine:
        """The torch backend runs no program, so the checker gets that of one worker with ample memory."""
        backend = self._tested.backend
        return backend.program.machine if isinstance(backend, KernelBackend) else Machine(1, 1 << 40)

    def _build(self) -> Outcome:
        self._tested = self._open(self._checkpoint)
        self._batches = Batches(self._tested, self._coverage)
        if self._backend == "torch":
            return _NO_KERNEL
        workers = self._machine.workers
        return Outcome(Status.PASSED, f"compiled for {workers} {self._sms}")

    def _static_check(self) -> Outcome:
        spec = self._tested.backend.graph.spec
        if refusal := kernel_refusal(spec):
            return Outcome(Status.NOT_APPLICABLE, refusal)
        most = min(self._tested.backend.max_rows, max(NARROW_ROWS, *self._coverage.batch_sizes))
        widths = [width for width in WIDTHS if width <= most]
        builds = [(1, False), *product(widths[1:], (False, True))]
        programs = [plan_unchecked(spec, self._machine, False, *build) for build in builds]
        if isinstance(backend := self._tested.backend, CudaBackend):
            self._builds = start_compiling(
                backend.build, programs, self._coverage.batch_sizes, self._coverage.speculations
            )
        proofs = list(map(check, programs))
        tasks, waits = sum(proof.tasks for proof in proofs), sum(proof.waits for proof in proofs)
        detail = f"{tasks:,} tasks and {waits:,} waits are safe, at widths {', '.join(map(str, widths))}"
        return Outcome(Status.PASSED, detail)

    def _accuracy(self, run: range) -> Outcome:
        comparison = self._compare(run)
        figures = comparison.figures()
        outcome = Outcome(Status.PASSED, describe_errors(figures), figures)
        if (row := comparison.first_beyond_tolerance()) is None:
            return outcome
        return failed(outcome, lambda: mismatch_with_reference(self._tested, self._reference, run[: row + 1]))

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

    def _kv_codes(self) -> Outcome:
        return check_kv_codes({run: (own.kv_codes, self._expected[run]) for run, own in self._plain.items()})

    def _routing(self) -> Outcome:
        runs = {run: (routes, self._expected[run]) for run, (_, routes, _) in self._plain.items() if routes}
        return check_routing(self._checkpoint, runs)

    def _agreement(self) -> Outcome:
        run = self._coverage.sampled
        residuals = self._tested.residuals(run)
        if (rank := first_true(differing_bits(residuals, residuals[0]))) is not None:
            detail = f"the residual of rank {rank} differs from that of rank 0 at position {run[-1]}"
            return Outcome(Status.FAILED, detail)
        return Outcome(Status.PASSED, f"all {len(residuals)} hold the same bits of the residual")

    def _first_token(self) -> Outcome:
        return check_first_tokens(self._tested, self._reference, len(self._coverage.sampled))

    def _repetition(self) -> Outcome:
        self._tested.move_pages()
        for relaunch, how in ((False, "on a rerun"), (True, "across a relaunch")):
            if failure := self._rerun(self._tested.options, how, relaunch):
                return failure
        return Outcome(Status.PASSED, "the same bits on other pages, and across a relaunch")

    def _batch(self, size: int) -> Outcome:
        wait(self._builds)
        return self._batches.check(size)

    def _stress(self) -> Outcome:
        if self._backend == "torch":
            return _NO_KERNEL
        workers = self._machine.workers
        variants = stress_variants(self._tested.options, self._backend, workers, self._group.size)
        for variant in variants:
            how = f"with schedule {variant.schedule_seed} on {variant.num_sms or workers} {self._sms}"
            how += " and delays" * variant.jitter
            try:
                if failure := self._rerun(variant, how) or self._rerun_batches(variant, how):
                    return failure
            except KernelError as error:
                raise KernelError(f"{how}: {error}") from error
        counts = ", ".join(map(str, sorted({variant.num_sms or workers for variant in variants})))
        others = f", and under {len(variants)} schedules on {counts} {self._sms}" * (len(variants) > 1)
        return Outcome(Status.PASSED, f"the same bits with delays injected, alone and in batches{others}")

    def _speculation(self, shape: Drafts) -> Outcome:
        return check_speculation(self._tested, self._coverage, shape)

    def _divergence(self) -> Outcome:
        return measure_divergence(self._tested, self._original.with_bf16_kv(), len(self._coverage.alone))

    def _lossless(self) -> Outcome:
        if self._backend == "torch":
            return Outcome(Status.NOT_APPLICABLE, "the torch backend holds bf16")
        packed = self._plain
        self.close()
        del self._tested, self._batches  # both forms at once may not fit
        gc.collect()
        try:
            fit_context(self._choice, self._checkpoint.with_quantization("none"), self._coverage.length)
        except DeviceError as error:
            return Outcome(Status.NOT_APPLICABLE, f"the bf16 model does not fit: {error}")
        unpacked = self._open(self._checkpoint.with_quantization("none"))
        for run, result in packed.items():
            if (row := first_true(differing_bits(result.logits, unpacked.logits(run)))) is not None:
                return Outcome(
                    Status.FAILED, f"the bits at position {run[row]} differ from those with bf16 weights"
                )
        return Outcome(Status.PASSED, "the same bits as with bf16 weights, alone and after a prefill")

    def _rerun(self, variant: KernelOptions, how: str, relaunch: bool = False) -> Outcome | None:
        """A failure, unless every run after a prefill gives the plain one's bits again."""
        for run, _ in product(self._coverage.after_prefill, range(self._coverage.repeats)):
            logits = self._tested.logits(run, variant, relaunch)
            if (row := first_true(differing_bits(logits, self._plain[run].logits))) is not None:
                outcome = Outcome(Status.FAILED, f"the bits at position {run[row]} differ {how}")
                return failed(outcome, partial(self._mismatch_with_plain, run[: row + 1], variant))
        return None

    def _rerun_batches(self, variant: KernelOptions, how: str) -> Outcome | None:
        if variant.num_sms != self._tested.options.num_sms:
            return None  # each SM count would cost two more builds
        for size, _ in product(self._coverage.batch_sizes, range(self._coverage.repeats)):
            fits = size <= self._tested.backend.max_rows
            if fits and (failure := self._batches.wrong_bits(size, variant, how)):
                return failure
        return None

    def _mismatch_with_plain(self, run: range, variant: KernelOptions) -> FirstMismatch | None:
        tested = self._tested
        return mismatch_in_bits(tested, run, tested.activations(run), tested.activations(run, variant))

    def _compare(self, run: range) -> Comparison:
        exact, bf16 = self._expected[run]
        return Comparison(self._plain[run].logits, exact.logits, bf16.logits)

    @cached_property
    def _plain(self) -> dict[range, _Result]:
        """All runs come before the reference, which needs their routes and passes over the weights once."""
        tested = self._tested
        return {
            run: _Result(tested.logits(run), tested.routes(run), tested.kv_codes(run))
            for run in self._coverage.runs
        }

    @cached_property
    def _expected(self) -> dict[range, Answers]:
        questions = [Question(run, usable_routes(result.routes)) for run, result in self._plain.items()]
        answers = self._reference.answer(questions)
        if not all(answer.logits.isfinite().all() for pair in answers for answer in pair):
            raise KernelError("transformers' own logits are not finite: check the weights")
        return dict(zip(self._plain, answers, strict=True))
