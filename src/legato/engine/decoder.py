"""Turns a batch of sequences into a launch of the backend."""

from array import array
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from typing import NamedTuple

from legato.backends.protocol import (
    Awaited,
    Backend,
    PrefillInput,
    Row,
    SamplingMetadata,
    SequenceInput,
    StepOutput,
)
from legato.engine.cache.manager import Allocation
from legato.engine.sequence import Sequence
from legato.plan.abi import MAX_DEPTH

Passes = Generator[list[StepOutput], None, None]  # what each pass over the weights gave each sequence

TRIAL_POSITIONS = 2

_FEWEST_SPECULATIVE_TOKENS = 3  # a shorter launch, as between the chunks of a prompt, cannot repay its setup
_IDLE_SECONDS = 0.001  # how long the engine waits for a mask before it looks for other work


class Limits(NamedTuple):
    tokens: int  # for each sequence; the cache has room for them
    should_stop: Callable[[], bool]
    seconds: float | None


class Decoder:
    """A token a pass. Those in `spec_decode` give the very same tokens in fewer passes."""

    can_follow_prefill = True  # it need not know a batch's last tokens in order to launch it

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.backends = [backend]  # with that of any draft model
        self._slow_masks = ThreadPoolExecutor(thread_name_prefix="legato-masks")

    def capture_graphs(self) -> None:
        for backend in self.backends:
            backend.capture_graphs()

    def prepare(self, seqs: int, scratch: Allocation) -> None:
        """Do now whatever a batch of up to `seqs` would otherwise do on first use."""
        self.backend.prepare(seqs)

    def launch(self, batch: list[Sequence], limits: Limits) -> Passes:
        """The caller gives each pass to the batch before it asks for the next. There may be none.

        Masks are made on this thread while the kernel runs, and the whole batch waits for a late one. So a
        sequence whose masks are slow has each made on another thread, and meanwhile its outputs are empty.
        """
        if not any(seq.constraint for seq in batch):
            return self._launch(batch, limits)
        return self._launch_constrained(batch, limits)

    def prefill_drafter(self, allocation: Allocation, token_ids: "array[int]", work: float) -> bool:
        """Have any draft model read more of a text that the model has. False if there was no more to read."""
        return False

    def max_drafts(self, batch: list[Sequence], limits: Limits) -> int:
        """For each sequence, in a pass."""
        refused = any(seq.constraint and not seq.constraint.takes_drafts for seq in batch)
        if refused or limits.tokens < _FEWEST_SPECULATIVE_TOKENS:
            return 0
        return min(self.backend.max_rows // len(batch), MAX_DEPTH) - 1

    def _launch(self, batch: list[Sequence], limits: Limits) -> Passes:
        """At least one pass, with every sequence in it."""
        return self._step_plainly(batch, limits)

    def _step_plainly(self, batch: list[Sequence], limits: Limits) -> Passes:
        with closing(self.backend.decode_batch([seq.to_input() for seq in batch], *limits)) as steps:
            for samples in steps:
                yield [StepOutput([sampled], 0) for sampled in samples]

    def _launch_constrained(self, batch: list[Sequence], limits: Limits) -> Passes:
        pool = self._slow_masks if len(batch) > 1 else None  # alone, it holds up nobody
        pending = {
            seq: mask for seq in batch if seq.constraint and (mask := seq.constraint.pending_mask(pool))
        }
        if not (ready := [seq for seq in batch if seq not in pending]):
            wait(pending.values(), _IDLE_SECONDS, FIRST_COMPLETED)
            return
        constraints = [seq.constraint for seq in ready if seq.constraint]
        planned = [(each.slow, each.takes_drafts) for each in constraints]
        one_step = pool and any(
            each.slow and each.masked for each in constraints
        )  # it has just one mask ready

        def should_stop() -> bool:
            changed = planned != [(each.slow, each.takes_drafts) for each in constraints]
            return changed or any(mask.done() for mask in pending.values()) or limits.should_stop()

        own_limits = limits._replace(tokens=1 if one_step else limits.tokens, should_stop=should_stop)
        with closing(self._launch(ready, own_limits)) as passes:
            for outputs in passes:
                given = iter(outputs)
                yield [StepOutput([], 0) if seq in pending else next(given) for seq in batch]


def feed(backend: Backend, inputs: list[tuple[Row, int]]) -> None:
    """Compute the state of one token for each row, by a decode step."""
    seqs = [SequenceInput(row, [token], SamplingMetadata(vocab_limit=1)) for row, token in inputs]
    with closing(backend.decode_batch(seqs, 1)) as steps:
        next(steps)


def trial_start(backend: Backend, scratch: Allocation, may_pause: bool) -> None:
    """Take a first token from prefill, and replay another, in room for `TRIAL_POSITIONS`."""
    sample = SequenceInput(scratch.row(0), [0], SamplingMetadata(vocab_limit=1))
    backend.prefill_batch([PrefillInput(scratch.row(0), [0], sample)])
    if may_pause:
        backend.replay(scratch.row(1), [0])


def trial_follow(backend: Backend, scratch: Allocation) -> None:
    """Queue a launch behind a prefill, if the backend can, in room for `TRIAL_POSITIONS`."""
    sampling = SamplingMetadata(vocab_limit=1, presence_penalty=1)  # a penalty takes torch kernels of its own
    first = SequenceInput(scratch.row(0), [0], sampling)
    queued = backend.queue_prefill([PrefillInput(first.row, [0], first)])

    def collect() -> None:
        queued.samples()

    if queued.can_be_followed:
        second = SequenceInput(scratch.row(1), [0, 0], sampling, awaited=Awaited(0, collect))
        with closing(backend.decode_batch([second], 1)) as steps:
            next(steps)
    else:
        collect()


def trial_run(backend: Backend, scratch: Allocation) -> None:
    """Prefill a token and decode another, in room for `TRIAL_POSITIONS`. It raises if the backend cannot."""
    backend.prefill(scratch.row(0), [0])
    feed(backend, [(scratch.row(1), 0)])
