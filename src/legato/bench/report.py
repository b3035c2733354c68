"""What a benchmark finds. `dataclasses.asdict` of a Report is the JSON that `legato bench` prints."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Seconds:
    """Of several repeats."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Seconds":
        return cls(statistics.median(samples), min(samples), max(samples))


@dataclass(frozen=True)
class Decode:
    """Generation after a prompt of `position` tokens, timed from the first token to the last."""

    position: int
    step_bytes: int  # the weights and KV that the mean step reads
    per_token: dict[str, Seconds]  # by runner: legato, and any of transformers and graph
    ceiling_seconds: float | None  # a plain read of `step_bytes`
    share: float | None  # the ceiling over Legato's median


@dataclass(frozen=True)
class FirstToken:
    prompt_tokens: int
    wait: dict[str, Seconds]  # by runner


@dataclass(frozen=True)
class KernelCosts:
    first_compile_seconds: float  # timed when this kernel entered the cache, which may be before this run
    cached_compile_seconds: float
    extra_memory_bytes: int  # the peak in use on the whole card, less the weights and the KV pool


@dataclass(frozen=True)
class Report:
    model: str
    load_format: str
    backend: str
    hardware: str
    versions: dict[str, str]
    new_tokens: int
    repeats: int
    decode: list[Decode]
    first_token: list[FirstToken]
    kernel: KernelCosts | None  # this and the ceilings are None unless the kernel runs on a GPU
