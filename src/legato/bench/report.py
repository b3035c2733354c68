"""What a benchmark finds. `dataclasses.asdict` of a Report is the JSON that `legato bench` prints."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from legato.errors import LegatoError
from legato.model.spec import Split


@dataclass(frozen=True)
class Seconds:
    """Of several repeats. The median is always one of them: of two in the middle, the slower."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Seconds":
        return cls(statistics.median_high(samples), min(samples), max(samples))


@dataclass(frozen=True)
class Percentiles:
    """Of many waits, in seconds. Each is one of them, so of up to 100 the 99th is the longest."""

    median: float
    p99: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Percentiles":
        return cls(statistics.median_high(samples), sorted(samples)[math.floor(0.99 * len(samples))])


@dataclass(frozen=True)
class Runs:
    new_tokens: int
    repeats: int


@dataclass(kw_only=True)
class StepReads:
    """What the mean timed step has to read. None of it is known of a server at a URL."""

    step_bytes: int | None = None  # of weights and KV
    experts_used: float | None = None  # by a layer that has any
    ceiling_seconds: float | None = None  # a plain read of `step_bytes`, where the kernel runs on a GPU
    share: float | None = None  # the ceiling over Legato's median
    speed_up: float | None = None  # the time with quantization "none" over this one, if both were timed


@dataclass(frozen=True)
class StateBytes:
    """Of one sequence's KV and recurrent state."""

    predicted: int  # by the model's shapes and windows
    held: int  # in the pages and slots that the cache has given it


@dataclass
class Decode(StepReads):
    """One sequence after a prompt of `position` tokens, timed from the first token to the last."""

    position: int
    per_token: dict[str, Seconds]  # by runner: legato, and any of http and the peers; or server
    bf16_ceiling_seconds: float | None = None  # a plain read of the same step with bf16 weights
    bf16_share: float | None = None  # that over Legato's median: above 1, no bf16 engine can keep up
    state: StateBytes | None = None  # at the first token, after any prompt but the short one


@dataclass
class Batch(StepReads):
    """A step gives each of the sequences a token. Only the time in which they all decode counts."""

    sequences: int
    step: Seconds
    ratio: float  # to the time per token of one sequence after the short prompt
    tokens_per_second: float
    cublas: Seconds | None = None  # the step's matrix products alone, in bf16


@dataclass
class Load:
    """So many clients that stream through HTTP at once. The rates count only the time in which all decode."""

    clients: int
    step: Seconds  # in which each gets a token
    tokens_per_second_each: float
    tokens_per_second: float
    first_token: Percentiles
    gap: Percentiles  # between two tokens of a stream
    engine_share: float | None = None  # the rate over that of the same batch with no server


@dataclass
class FirstToken:
    prompt_tokens: int
    wait: dict[str, Seconds]  # by runner
    speed_up: float | None = None  # like a step's


@dataclass(frozen=True)
class Wait:
    """One of the cases of `--first-token`."""

    case: str
    cached_tokens: int
    new_tokens: int  # those of the prompt that were computed
    wait: Seconds


@dataclass(frozen=True)
class CachedPrefix:
    cached_tokens: int
    fresh_tokens: int
    wait: Seconds  # for the first token


@dataclass(frozen=True)
class Pause:
    """What a running stream suffers while another request's prompt is prefilled."""

    prompt_tokens: int
    longest: Seconds


@dataclass(frozen=True)
class SchemaCost:
    """The time of a token, a step or a pass with a JSON schema, and without."""

    under_schema: Seconds
    free: Seconds
    ratio: float


@dataclass(frozen=True)
class KernelCosts:
    first_compile_seconds: float  # timed when this kernel entered the cache, which may be before this run
    cached_compile_seconds: float
    extra_memory_bytes: int  # the peak in use on the whole card, less the weights and the KV pool
    pool_bytes: int  # of KV and recurrent state


@dataclass
class HeldWeights:
    quantization: str
    nbytes: int
    bf16_bytes: int  # what they take with quantization "none"
    bf16_matrices: list[str] | None = None  # those left so, where a kernel was asked for another format
    # Of the matrices that are lossless, if any is.
    escape_rate: float | None = None  # escapes for each weight
    extended_tiles: int | None = None


@dataclass(frozen=True)
class DraftPass:
    """A pass of one sequence that checks drafts from a lookup, after a prompt of `position` tokens."""

    position: int
    drafts: int  # asked for; the pass has a row more
    drafts_checked: float  # by the mean timed pass
    per_pass: Seconds
    plain_step: Seconds
    ratio: float  # of the two


@dataclass(frozen=True)
class DraftedReply:
    """The same reply through the engine with n-gram speculation and without, from request to last token."""

    drafts: int  # the most in a pass
    per_token: Seconds
    plain_per_token: Seconds
    ratio: float  # of the two
    found: float  # the fraction of the reply's tokens for which a lookup has a draft
    first_right: float  # and for which that draft is right
    drafted: float  # the engine's own counts, for the mean timed reply
    accepted: float
    tokens_per_round: float | None = None  # of the passes that checked any


@dataclass
class Speculation:
    passes: list[DraftPass] = field(default_factory=list)
    rejected: DraftedReply | None = None  # a random text, whose drafts are found but wrong
    upper_bound: DraftedReply | None = None  # a loop, whose every draft is right


@dataclass
class Report:
    """Of one format of the weights. Serving, speculation and the peers are timed beside the first alone."""

    model: str
    load_format: str | None  # None for a server at a URL
    backend: str
    hardware: str  # or the URL
    versions: dict[str, str]
    new_tokens: int
    repeats: int
    transformers_runs: Runs | None = None  # if they were cut short
    decode: list[Decode] = field(default_factory=list)  # the short prompt comes first
    first_token: list[FirstToken] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    sampling: dict[str, Seconds] = field(default_factory=dict)  # per token, by the way of sampling it
    dialects: dict[str, Seconds] = field(default_factory=dict)  # per streamed token
    schema: dict[str, SchemaCost] = field(default_factory=dict)  # alone, batch, pass and drafts
    cached_prefix: CachedPrefix | None = None
    pause: Pause | None = None
    cancel: Seconds | None = None  # from closing a stream until the engine and its device are idle
    kernel: KernelCosts | None = None
    failures: dict[str, str] = field(default_factory=dict)  # why a part that was asked for is missing
    weights: HeldWeights | None = None  # None for a server at a URL
    speculation: Speculation | None = None
    other_formats: list["Report"] = field(default_factory=list)
    split: Split = field(default_factory=Split)
    ranks_on_device: int = 1  # all bytes are those on the device of rank 0, which so many ranks share
    kv_cache_dtype: str = "auto"

    @property
    def formats(self) -> dict[str, "Report"]:
        """This report and those of the other formats, by quantization. A server's has no name."""
        return {own.weights.quantization if own.weights else "": own for own in (self, *self.other_formats)}

    def add_decode(self, position: int, per_token: dict[str, Seconds]) -> None:
        if known := next((decode for decode in self.decode if decode.position == position), None):
            known.per_token |= per_token
        else:
            self.decode.append(Decode(position, per_token))

    def add_first_token(self, prompt_tokens: int, wait: dict[str, Seconds]) -> None:
        if known := next((first for first in self.first_token if first.prompt_tokens == prompt_tokens), None):
            known.wait |= wait
        else:
            self.first_token.append(FirstToken(prompt_tokens, wait))

    def add_batch(self, sequences: int, step: Seconds) -> Batch:
        alone = next(iter(self.decode[0].per_token.values()))
        self.batches.append(Batch(sequences, step, step.median / alone.median, sequences / step.median))
        return self.batches[-1]

    def batch_of(self, sequences: int) -> Batch | None:
        return next((batch for batch in self.batches if batch.sequences == sequences), None)

    def add_load(self, load: Load) -> None:
        if self.weights and (batch := self.batch_of(load.clients)):  # a URL's batches are no engine's own
            load.engine_share = load.tokens_per_second / batch.tokens_per_second
        self.loads.append(load)

    def compare_formats(self) -> None:
        """Fill in the speed-ups, if quantization "none" is among the formats."""
        if self.other_formats and (bf16 := self.formats.get("none")):
            baseline = {case: seconds for case, _, seconds in bf16._cases()}
            for report in self.formats.values():
                for case, figures, seconds in report._cases():
                    if case in baseline:
                        figures.speed_up = baseline[case].median / seconds.median

    def _cases(self) -> Iterator[tuple[tuple[str, int], StepReads | FirstToken, Seconds]]:
        for decode in self.decode:
            yield ("decode", decode.position), decode, decode.per_token["legato"]
        for batch in self.batches:
            yield ("batch", batch.sequences), batch, batch.step
        for first in self.first_token:
            if "legato" in first.wait:  # a peer may have managed a prompt that Legato did not
                yield ("first token", first.prompt_tokens), first, first.wait["legato"]

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """A part that fails, if only for want of memory, must not cost the figures of the others."""
        try:
            yield
        except Exception as error:
            self.failures[part] = str(error) if isinstance(error, LegatoError) else repr(error)
