"""What a benchmark finds. `dataclasses.asdict` of a Report is the JSON that `legato bench` prints."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from legato.errors import LegatoError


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


@dataclass
class Decode(StepReads):
    """One sequence after a prompt of `position` tokens, timed from the first token to the last."""

    position: int
    per_token: dict[str, Seconds]  # by runner: legato, and any of http, transformers and graph; or server


@dataclass
class Batch(StepReads):
    """A step gives each of the sequences a token. Only the time in which they all decode counts."""

    sequences: int
    step: Seconds
    ratio: float  # to the time per token of one sequence after the short prompt
    tokens_per_second: float


@dataclass
class FirstToken:
    prompt_tokens: int
    wait: dict[str, Seconds]  # by runner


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
class KernelCosts:
    first_compile_seconds: float  # timed when this kernel entered the cache, which may be before this run
    cached_compile_seconds: float
    extra_memory_bytes: int  # the peak in use on the whole card, less the weights and the KV pool


@dataclass
class Report:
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
    batches: list[Batch] = field(default_factory=list)
    sampling: dict[str, Seconds] = field(default_factory=dict)  # per token, by the way of picking it
    cached_prefix: CachedPrefix | None = None
    pause: Pause | None = None
    kernel: KernelCosts | None = None
    failures: dict[str, str] = field(default_factory=dict)  # why a part that was asked for is missing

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

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """A part that fails, if only for want of memory, must not cost the figures of the others."""
        try:
            yield
        except Exception as error:
            self.failures[part] = str(error) if isinstance(error, LegatoError) else repr(error)
