"""Times one sequence by the wall clock, the same way for every runner."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from legato.bench.progress import progress
from legato.bench.report import Report, Runs, Seconds
from legato.bench.workload import FEWEST_TOKENS, SHORT_PROMPT, Prompts

_WARM_UP_TOKENS = 4


class Timing(NamedTuple):
    first_token: float
    per_token: float

    @classmethod
    def of(cls, sent: float, arrivals: Sequence[float]) -> "Timing":
        return cls(arrivals[0] - sent, (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1))


class Timings(NamedTuple):
    """By runner."""

    first_token: dict[str, Seconds]
    per_token: dict[str, Seconds]


Runner = Callable[[list[int], int], Timing]  # generates so many tokens after a prompt
Runners = Mapping[str, Runner]


def time_runners(runners: Runners, next_prompt: Callable[[], list[int]], runs: Runs) -> Timings:
    """A short round to warm up, then the repeats. Runners take turns, so a busy spell slows all alike."""
    for run in runners.values():
        run(next_prompt(), min(runs.new_tokens, _WARM_UP_TOKENS))
    rounds = [
        {name: run(next_prompt(), runs.new_tokens) for name, run in runners.items()}
        for _ in range(runs.repeats)
    ]
    return Timings(
        {name: Seconds.of([round_[name].first_token for round_ in rounds]) for name in runners},
        {name: Seconds.of([round_[name].per_token for round_ in rounds]) for name in runners},
    )


class Stopwatch:
    """Times the cases that Legato, its peers and any server have in common, and writes them in a report."""

    def __init__(self, report: Report, prompts: Prompts) -> None:
        self._report = report
        self._prompts = prompts

    def short_prompt(self, runners: Runners, runs: Runs) -> None:
        _announce(runners, SHORT_PROMPT)
        timings = time_runners(runners, partial(self._prompts.fresh, SHORT_PROMPT), runs)
        self._report.add_decode(SHORT_PROMPT, timings.per_token)
        self._report.add_first_token(SHORT_PROMPT, timings.first_token)

    def first_tokens(self, lengths: Sequence[int], runners: Runners, repeats: int) -> None:
        for length in lengths:
            _announce(runners, length)
            with self._report.attempt(f"a prompt of {length:,} for {' and '.join(runners)}"):
                runs = Runs(FEWEST_TOKENS, repeats)
                timings = time_runners(runners, partial(self._prompts.fresh, length), runs)
                self._report.add_first_token(length, timings.first_token)

    def decode_at(self, position: int, runners: Runners, runs: Runs) -> list[int]:
        """No first token is reported, so one prompt serves all runs from the cache. That is returned."""
        _announce(runners, position)
        prompt = self._prompts.fresh(position)
        self._report.add_decode(position, time_runners(runners, prompt.copy, runs).per_token)
        return prompt


def _announce(runners: Runners, prompt_tokens: int) -> None:
    progress(f"Timing {' and '.join(runners)} after {prompt_tokens:,} prompt tokens")
