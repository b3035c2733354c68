"""Checks that rows at different positions have, in a batch, the very bits that they have alone."""

import random
from functools import cached_property, partial
from itertools import cycle

import torch
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.backend import KernelBackend
from legato.backends.protocol import SequenceInput
from legato.backends.sampling.sampler import sample
from legato.oracle.coverage import Coverage
from legato.oracle.first_mismatch import failed, mismatch_in_bits
from legato.oracle.report import FirstMismatch, Outcome, Status
from legato.oracle.sampling_check import samplings
from legato.oracle.tolerance import differing_bits
from legato.oracle.under_test import BackendUnderTest


class Batches:
    """A batch of n holds the first n rows. Each has tokens of its own, and so experts of its own."""

    def __init__(self, tested: BackendUnderTest, coverage: Coverage) -> None:
        self._tested = tested
        self._steps = coverage.batch_steps
        self._positions = coverage.batch_positions
        chance, vocab = random.Random(1), range(tested.spec.vocab)
        self._tokens = [chance.choices(vocab, k=self._steps) for _ in self._positions]

    def check(self, size: int) -> Outcome:
        backend = self._tested.backend
        if isinstance(backend, KernelBackend) and (reason := backend.rows_refusal(size)):
            return Outcome(Status.NOT_APPLICABLE, reason)
        passed = Outcome(Status.PASSED, "each row has the bits and the token that it has alone")
        return self.wrong_bits(size, None, "in the batch") or self._wrong_sample(size) or passed

    def wrong_bits(self, size: int, variant: KernelOptions | None, how: str) -> Outcome | None:
        alone = self._alone[:size]
        differing = differing_bits(self._logits(slice(size), self._steps, variant), alone).T.nonzero()
        if not len(differing):
            return None
        step, row = differing[0].tolist()
        detail = f"the bits of row {row} of {size} at position {self._positions[row] + step} differ {how}"
        outcome = Outcome(Status.FAILED, detail)
        if not isinstance(self._tested.backend, KernelBackend):
            return outcome  # torch keeps only its last row's activations
        return failed(outcome, partial(self._mismatch, size, row, step + 1, variant))

    @cached_property
    def _alone(self) -> Tensor:
        rows = self._tested.branch(self._positions)
        return torch.stack(list(map(self._tested.backend.logits, rows, self._tokens)))

    def _logits(self, rows: slice, steps: int, variant: KernelOptions | None) -> Tensor:
        branches = self._tested.branch(self._positions[rows], variant)
        return self._tested.backend.batch_logits(branches, [own[:steps] for own in self._tokens[rows]])

    def _wrong_sample(self, size: int) -> Outcome | None:
        """Neighbours sample in different ways, so their filters take different numbers of rounds."""
        rows = self._tested.branch(self._positions[:size])
        kinds = samplings(self._tested.spec.vocab).values()
        seqs = list(map(SequenceInput, rows, (own[:1] for own in self._tokens), cycle(kinds)))
        (samples,) = self._tested.backend.decode_batch(seqs, 1)
        for index, (seq, sampled) in enumerate(zip(seqs, samples, strict=True)):
            if sampled != (wanted := sample(self._alone[index, 0], seq, seq.row.position)):
                detail = f"row {index} sampled token {sampled.token}, but its logits give {wanted.token}"
                return Outcome(Status.FAILED, detail)
        return None

    def _mismatch(
        self, size: int, row: int, steps: int, variant: KernelOptions | None
    ) -> FirstMismatch | None:
        replay, start = self._tested.replay, self._positions[row]
        alone = replay(lambda options: self._logits(slice(row, row + 1), steps, options)[0, -1], None)
        batched = replay(lambda options: self._logits(slice(size), steps, options)[row, -1], variant, row)
        return mismatch_in_bits(self._tested, range(start, start + steps), alone, batched)
