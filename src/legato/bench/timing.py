"""Times generation by the wall clock, the same way for every runner."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from legato.bench.report import Seconds

# Given a prompt and a count, generates that many tokens greedily. It returns the `time.perf_counter()`
# at which the first and the last reached the host.
Runner = Callable[[list[int], int], tuple[float, float]]


@dataclass(frozen=True)
class Timings:
    """By runner."""

    first_token: dict[str, Seconds]
    per_token: dict[str, Seconds]


def time_runners(
    runners: Mapping[str, Runner], vocab: int, prompt_tokens: int, new_tokens: int, repeats: int
) -> Timings:
    """One round to warm up, then `repeats`. Runners take turns, so a busy spell slows them all alike."""
    first_token: dict[str, list[float]] = {name: [] for name in runners}
    per_token: dict[str, list[float]] = {name: [] for name in runners}
    for round_ in range(1 + repeats):
        prompt = random.Random(round_).choices(range(vocab), k=prompt_tokens)  # new, so no KV can be reused
        for name, run in runners.items():
            start = time.perf_counter()
            first, last = run(prompt, new_tokens)
            first_token[name].append(first - start)
            per_token[name].append((last - first) / (new_tokens - 1))

    def after_warm_up(samples: dict[str, list[float]]) -> dict[str, Seconds]:
        return {name: Seconds.of(times[1:]) for name, times in samples.items()}

    return Timings(after_warm_up(first_token), after_warm_up(per_token))
