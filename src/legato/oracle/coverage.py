"""Which positions a verification decodes, and under which disturbances."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from legato.backends.emulator.backend import MAX_SMS
from legato.backends.kernel_options import KernelOptions
from legato.errors import InputError, checks
from legato.model.build import build_graph
from legato.model.spec import ModelSpec
from legato.plan.abi import MAX_ROWS, NARROW_ROWS, PAGE_POSITIONS, SPAN_POSITIONS, STRIP_POSITIONS
from legato.plan.layout import WeightLayout

_LONGEST_DEFAULT_WINDOW = 4096
# On this many, a tiny model leaves some SMs idle, and a producer can run a whole step ahead.
_MANY_SMS = 40


class Drafts(NamedTuple):
    """The shape of a batch that speculates. Each costs a build."""

    seqs: int
    drafts: int  # for each
    delayed: bool = False

    @property
    def rows(self) -> int:
        return self.seqs * (1 + self.drafts)

    @property
    def tokens(self) -> int:
        """Enough for a pass that accepts every draft, one that accepts half, and one with room for one."""
        return (1 + self.drafts) + (1 + self.drafts // 2) + 2


@dataclass(frozen=True)
class _Effort:
    steps_alone: int
    steps_after_prefill: int
    sampled_steps: int
    repeats: int
    batch_sizes: tuple[int, ...] = (3, 9)  # one for each narrow build of several rows, neither of them full
    batch_steps: int = 2
    speculations: tuple[Drafts, ...] = (Drafts(2, 3),)


_EFFORTS = {
    "cuda": _Effort(
        SPAN_POSITIONS + STRIP_POSITIONS,
        steps_after_prefill=24,
        sampled_steps=8,
        repeats=3,
        batch_sizes=(3, 8, 9, 16, *(size for size in (17, 64) if size <= MAX_ROWS)),
        batch_steps=6,
        speculations=(Drafts(1, 7), Drafts(3, 4, delayed=True)),
    ),
    "torch": _Effort(80, steps_after_prefill=24, sampled_steps=8, repeats=1),
    "emulator": _Effort(STRIP_POSITIONS + 2, steps_after_prefill=6, sampled_steps=3, repeats=1),
}
# The emulator takes seconds a token for any but a tiny model.
_TINY_MODEL_BYTES = 32 << 20
_LEAST_EFFORT = _Effort(3, steps_after_prefill=3, sampled_steps=2, repeats=1, speculations=(Drafts(2, 1),))


@dataclass(frozen=True)
class Coverage:
    """A run is a range of positions to decode, after a prefill of all that come before it."""

    alone: range
    after_prefill: tuple[range, ...]
    sampled: range
    repeats: int
    batch_sizes: tuple[int, ...]
    batch_steps: int
    speculations: tuple[Drafts, ...]
    length: int  # of the one sequence that all runs lie in

    @property
    def runs(self) -> tuple[range, ...]:
        return self.alone, *self.after_prefill

    @property
    def batch_positions(self) -> list[int]:
        """Where each row of the largest batch starts: some at the edges, and the others anywhere.

        Later rows repeat those places, since each costs a saved recurrent state.
        """
        last = self.length - self.batch_steps
        edges = [last, 0, SPAN_POSITIONS - 1, PAGE_POSITIONS - 1, STRIP_POSITIONS - 1]
        edges += [run[len(run) // 2] - 1 for run in self.after_prefill]
        anywhere = random.Random(0).choices(range(last + 1), k=NARROW_ROWS)
        places = [*dict.fromkeys(min(edge, last) for edge in edges), *anywhere][:NARROW_ROWS]
        return [places[row % NARROW_ROWS] for row in range(max(self.batch_sizes))]

    def speculation_positions(self, shape: Drafts) -> list[int]:
        """Where each sequence starts, so that the drafts of its first pass lie across an edge."""
        last = self.length - shape.tokens
        return [min(edge, last) for edge in (SPAN_POSITIONS - 2, PAGE_POSITIONS - 1, last)][: shape.seqs]


def choose_coverage(spec: ModelSpec, backend: str, steps: int | None, positions: Sequence[int]) -> Coverage:
    """Runs of `steps` tokens: one from the start, and one across each of `positions`."""
    effort, limit = _EFFORTS[backend], spec.max_positions
    if backend == "emulator" and WeightLayout(build_graph(spec)).nbytes > _TINY_MODEL_BYTES:
        effort = _LEAST_EFFORT
    if steps is not None:
        steps = checks.integer("steps", steps, 2)
        if steps >= limit:
            raise InputError(f"steps must be below the model's limit of {limit:,} tokens, not {steps:,}")
    for position in positions:
        if checks.integer("position", position, 1) >= limit:
            raise InputError(f"position must be below the model's limit of {limit:,}, not {position:,}")
    count = steps or min(effort.steps_after_prefill, limit - 1)
    starts = {max(1, min(edge - count // 2, limit - count)) for edge in positions or _default_edges(spec)}
    runs = tuple(range(start, start + count) for start in sorted(starts))
    alone = range(steps or min(effort.steps_alone, limit))
    sampled, batch_steps = runs[0][: effort.sampled_steps], min(effort.batch_steps, count)
    # A sequence that speculates needs a prompt to draft from, and room for its reply.
    speculating = min(limit, 2 * max(shape.tokens for shape in effort.speculations))
    length = max(alone.stop, runs[-1].stop, speculating)
    return Coverage(
        alone, runs, sampled, effort.repeats, effort.batch_sizes, batch_steps, effort.speculations, length
    )


def _default_edges(spec: ModelSpec) -> set[int]:
    """Where a strip, a page and a span all end, and where a longer window begins to slide."""
    windows = (state.window or 0 for state in build_graph(spec).kv_states)
    return {SPAN_POSITIONS, *(size for size in windows if SPAN_POSITIONS < size <= _LONGEST_DEFAULT_WINDOW)}


def stress_variants(plain: KernelOptions, backend: str, workers: int, ranks: int) -> list[KernelOptions]:
    """Builds that must give the plain one's very bits."""
    variants = [replace(plain, jitter=True)]
    if backend == "emulator":
        many = min(_MANY_SMS, MAX_SMS // ranks)
        others = many - (many == workers), 1 + (workers == 1)
        variants = [plain, *(replace(plain, num_sms=count) for count in others), *variants]
    return [replace(options, schedule_seed=seed) for seed, options in enumerate(variants, 1)]


def describe_run(run: range) -> str:
    return f"{run.start}-{run[-1]}"
