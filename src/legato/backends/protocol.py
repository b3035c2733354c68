"""What the engine asks of a backend."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from legato.distributed.group import Group
from legato.errors import KernelError
from legato.executor.chunk import Row as Row
from legato.model.graph import Graph


@dataclass(frozen=True)
class SamplingMetadata:
    """How the decode loop samples tokens. The noise depends on the seed, position and token alone.

    In order: the mask and `min_position`, the bias, the penalties, the temperature, min-p, top-k, top-p.
    Among equal logits, the lowest id ranks first.
    """

    vocab_limit: int  # ids from here on are never sampled
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0  # 0 <= seed < 2**64
    stop_tokens: Sequence[int] = ()
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt or the reply
    presence_penalty: float = 0.0  # these two are on tokens of the reply
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_position: int = 0  # an input before it is never followed by a stop token
    logprobs: int | None = None  # how many top logprobs to report; None reports nothing
    logprob_token_ids: Sequence[int] = ()  # others to report with them
    processed_logprobs: bool = False  # they are of what is sampled from, after all the steps above

    @property
    def filtered(self) -> bool:
        return self.temperature > 0 and (
            0 < self.top_k < self.vocab_limit or self.top_p < 1 or self.min_p > 0
        )

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class Awaited(NamedTuple):
    """A launch's first input that a `QueuedPrefill` has yet to sample. It stays on the device."""

    sample: int  # its index among those of the prefill
    collect: Callable[[], None]  # asks for the samples. The launch calls it, before it gives any token.


@dataclass(frozen=True)
class SequenceInput:
    """One sequence of a batch. No two sequences write to the same page."""

    row: Row
    token_ids: Sequence[int]  # the last is the next input; only penalties and a Lookup read the others
    sampling: SamplingMetadata
    prompt_length: int = 1  # of `token_ids`; the rest is the reply so far
    # Which tokens may follow `token_ids` and then the given ones, as bit t % 32 of int32 word t // 32. It is
    # called while the layers run, for drafts too, but never past a stop token or a token that it forbids.
    mask: Callable[[Sequence[int]], Tensor] | None = None
    # Up to so many tokens that the mask all but forces after the given ones. A Lookup drafts them.
    fast_forward: Callable[[Sequence[int], int], Sequence[int]] | None = None
    # With this, the last of `token_ids` only holds its place, and masks follow `collect`.
    awaited: Awaited | None = None

    def after(self, tokens: Sequence[int]) -> Self:
        """The same sequence, for a plain step after those."""
        mask, row = self.mask, self.row.after(len(tokens))
        later_mask = mask and (lambda more: mask([*tokens, *more]))
        return replace(
            self, row=row, token_ids=[*self.token_ids, *tokens], mask=later_mask, fast_forward=None
        )


class Scoring(NamedTuple):
    """Asks, after each input, for the logprob of its next token and for the `top_n` highest.

    Logits that are not finite give a fault. An id from `vocab_limit` on has a logprob of -inf.
    """

    next_token_ids: Sequence[int]  # the last inputs may lack one
    top_n: int
    vocab_limit: int


class PrefillInput(NamedTuple):
    """Consecutive tokens of one sequence. No other input of its call reads or writes what it writes."""

    row: Row
    token_ids: Sequence[int]
    sample: SequenceInput | None = None  # the last of them as a decode step would take it, to sample after it
    scoring: Scoring | None = None
    next_token: int = (
        0  # after them, if it is known. Only a trained draft reads it, so any other is harmless.
    )


class SampledToken(NamedTuple):
    """Logprobs are over the ids below `vocab_limit`. A top token that cannot be sampled is left out."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    fault: str | None = None  # why there is no token; the other sequences are unharmed
    named: tuple[tuple[int, float], ...] = ()  # for its `logprob_token_ids`
    ranks: tuple[int, ...] = ()  # of the token, and then of each named one; 1 is the likeliest
    ruled_out: bool = False  # the fault is the request's own: its masks and biases allow no token


class PrefillOutput(NamedTuple):
    sampled: SampledToken | None
    scores: list[SampledToken]


class QueuedPrefill(NamedTuple):
    """A prefill that may still be running. Ask for its `samples` once, and before the backend's next call.

    If it `can_be_followed`, that call may instead be a launch that has any of them as `Awaited` inputs, or
    any launch if there are none. It is then prepared while prefill runs, and the device never waits for it.
    """

    scores: list[list[SampledToken]]  # for each input
    samples: Callable[[], list[SampledToken]]  # for those that asked for one; it waits for the work
    can_be_followed: bool = False


@dataclass(frozen=True)
class Lookup:
    """Drafts from a sequence's own text.

    Its last n tokens are sought earlier in it, for the largest n from `shortest` to `longest` that has a
    match. The drafts are what followed the latest such match. Where that runs into the end of the text, the
    drafts so far continue it, so a loop goes on looping. A sequence's `fast_forward` tokens take their place,
    unless they begin with them: `backends/sampling/masks.py` says when those are asked for.
    """

    drafts: int  # for each sequence in each pass, if there is a match
    shortest: int
    longest: int
    mask_seconds: float = math.inf  # a kernel's host rejects the drafts whose masks it has not begun by then


@dataclass(frozen=True)
class Trained:
    """Drafts from the model's trained draft, which samples as the sequence does, but under no mask.

    They need the taps of the pass before, so a call's first pass has only those of `lookup`. In later ones,
    a match of `lookup` takes their place.
    """

    drafts: int  # for each sequence in each pass; at most those of the `DraftSpec`
    lookup: Lookup | None = None  # its own `drafts` must be the same
    # For tests. By the call's end it has heard of each round: the sequence's index, the position of the
    # token that the drafts follow, and their float32 [drafts, the draft's vocabulary] logits.
    observer: Callable[[int, int, Tensor], None] | None = None


# Drafts for many passes, or each sequence's for a single one.
Drafting = Lookup | Trained | Sequence[Sequence[int]]


class StepOutput(NamedTuple):
    """What one pass gave one sequence."""

    samples: list[SampledToken]  # one more than the drafts that were accepted
    drafted: int


class Backend(Protocol):
    """Runs one call at a time: close a generator before the next call. Callers validate token ids.

    A generator may be closed at any point, and the launch may by then have run past the last token that was
    taken. With KV alone, a sequence can go on from any earlier position. Recurrent state goes back only as
    `Row` says, so a caller that may drop tokens of a sequence and still go on with it gives it an anchor.
    A position that is out of reach is an error or a fault, and never gives a token.
    """

    name: str
    device: torch.device
    group: Group  # of a split model, this is the backend of rank 0. Whoever is done with it closes the group.
    graph: Graph
    max_rows: int  # the most sequences of a batch
    max_launch_seconds: float | None = None  # the default of that option on this device

    def prepare(self, rows: int, speculative: bool = False) -> None:
        """Do now whatever a batch of up to `rows` would otherwise do on first use."""

    def capture_graphs(self) -> None:
        """Capture every CUDA graph that it lacks, and from then on none in any other call.

        A capture makes `torch.cuda.synchronize()` fail in every thread, so no request may cause one.
        """

    def update_weights(self, update: Mapping[str, Tensor]) -> None:
        """Take the values of a `checked_update`. They are in place on return."""

    def reload_weights(self) -> None:
        """On this rank, read from the checkpoint again all that no update has replaced."""

    def relink(self) -> None:
        """On this rank, any tensor may have moved: drop or renew all that holds an address."""

    def resize_slots(self, slots: int) -> None:
        """Hold so many recurrent states, in place of one. What the slots held is lost."""

    def copy_slot(self, source: int, target: int) -> None:
        """Give a sequence the recurrent state of a snapshot."""

    def prefill_batch(
        self, inputs: Sequence[PrefillInput], should_stop: Callable[[], bool] | None = None
    ) -> list[PrefillOutput]:
        """Write the state of all their tokens, in as few passes over the weights as memory allows.

        A position gets the same bits in any call. It returns once the work is done, or all but done. Where
        that takes long it may give up if `should_stop()`: it then returns nothing, and the state is spoiled.
        """

    def queue_prefill(self, inputs: Sequence[PrefillInput]) -> QueuedPrefill:
        """The same, but it may return as soon as the device has been given the work."""
        outputs = self.prefill_batch(inputs)
        samples = [output.sampled for output in outputs if output.sampled]
        return QueuedPrefill([output.scores for output in outputs], lambda: samples)

    def replay(self, row: Row, token_ids: Sequence[int], next_token: int = 0) -> None:
        """Write the state of `token_ids` with the bits that decoding them gives, which are not prefill's."""

    def decode_batch(
        self,
        seqs: Sequence[SequenceInput],
        steps: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[SampledToken], None, None]:
        """Yield each sequence's token, for 1 to `steps` steps. Closing it stops the work.

        It ends after a step in which any sequence met a stop token or a fault; soon after `should_stop()` is
        true or `seconds` have passed; when a mask is very late; or at the backend's own limit.
        Only a late mask that follows an awaited token can leave it with no step at all.
        """

    def speculate(
        self,
        seqs: Sequence[SequenceInput],
        drafting: Drafting,
        tokens: int,
        should_stop: Callable[[], bool] | None = None,
        seconds: float | None = None,
    ) -> Generator[list[StepOutput], None, None]:
        """Like `decode_batch`, with the very same tokens, but a pass also checks drafts of the next tokens.

        A draft is accepted if it and all before it are what was sampled, and no stop token. Sequences take a
        row each and as many more as the most drafts of any; all must fit `max_rows`.
        None gets more than `tokens`, for which drafts are cut short, and it ends once any has so many.
        """

    def batch_logits(self, rows: Sequence[Row], token_ids: Sequence[Sequence[int]]) -> Tensor:
        """Feed each row equally many tokens through the decode path: float32 [row, step, vocab]."""

    def prefill(self, row: Row, token_ids: Sequence[int]) -> None:
        self.prefill_batch([PrefillInput(row, token_ids)])

    def decode(
        self, row: Row, token: int, steps: int, sampling: SamplingMetadata
    ) -> Generator[int, None, None]:
        """Feed `token` to one row and yield `steps` tokens, or end after a stop token."""
        token_ids = [token]
        while (done := len(token_ids) - 1) < steps:
            seq = SequenceInput(row.after(done), token_ids[:], sampling)
            with closing(self.decode_batch([seq], steps - done)) as samples:
                for (sampled,) in samples:
                    if sampled.fault:
                        raise KernelError(sampled.fault)
                    token_ids.append(sampled.token)
                    yield sampled.token
                    if sampled.token in sampling.stop_tokens:
                        return

    def logits(self, row: Row, token_ids: Sequence[int]) -> Tensor:
        return self.batch_logits([row], [token_ids])[0]


def not_finite(position: int) -> SampledToken:
    return SampledToken(-1, fault=f"the logits at position {position} are not finite: check the weights")


def none_allowed(position: int) -> SampledToken:
    return SampledToken(-1, fault=f"every token is ruled out after position {position}", ruled_out=True)
