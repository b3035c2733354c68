"""Turns a batch of sequences into a launch of the backend."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple

from legato.backends.protocol import Backend, Row, SamplingMetadata, SequenceInput, StepOutput
from legato.engine.sequence_group import Choice

Passes = Generator[list[StepOutput], None, None]  # what each pass over the weights gave each member


class Limits(NamedTuple):
    tokens: int  # for each member; its pages cover them
    should_stop: Callable[[], bool]
    seconds: float | None


class Decoder:
    """A token a pass. Those in `speculation` give the very same tokens in fewer passes."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def prepare(self, seqs: int, spare_pages: Sequence[int]) -> None:
        """Do now whatever a batch of up to `seqs` would otherwise do on first use."""
        self.backend.prepare(seqs)

    def launch(self, batch: Sequence[Choice], limits: Limits) -> Passes:
        """At least one pass. The caller gives each to the batch before it asks for the next."""
        seqs = [choice.to_input() for choice in batch]
        with closing(self.backend.decode_batch(seqs, *limits)) as steps:
            for samples in steps:
                yield [StepOutput([sampled], 0) for sampled in samples]


def feed(backend: Backend, inputs: Sequence[tuple[Row, int]]) -> None:
    """Write the KV of one token for each row, by a decode step."""
    seqs = [SequenceInput(row, [token], SamplingMetadata(vocab_limit=1)) for row, token in inputs]
    with closing(backend.decode_batch(seqs, 1)) as steps:
        next(steps)


def trial_run(backend: Backend, spare_pages: Sequence[int]) -> None:
    """Prefill a token and decode another. It raises if the backend cannot."""
    backend.prefill(Row(0, spare_pages), [0])
    feed(backend, [(Row(1, spare_pages), 0)])
