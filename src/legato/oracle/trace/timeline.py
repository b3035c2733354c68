"""What a trace holds. Every time is in microseconds, counted from the start of the step."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from legato.oracle.ranks import Ranks
from legato.plan.abi import SUMS, Op, Task

STATES = ("waiting for inputs", "waiting for weights or KV", "computing")
STATE_COLOURS = ("#f0a23c", "#a9cdea", "#1d4477")  # told apart by lightness as well as by hue
GAP_COLOUR = "#8a2be2"


class Span(NamedTuple):
    """One task on one SM."""

    task: Task
    start: float
    ready: float  # when its inputs had all arrived
    tile_wait: float  # in all, between `ready` and `end`
    end: float

    @property
    def edges(self) -> tuple[float, float, float, float]:
        """The bounds of the STATES. Many short waits for tiles are laid out as one, before the computing."""
        return self.start, self.ready, min(self.ready + self.tile_wait, self.end), self.end

    @property
    def split(self) -> list[float]:
        """The time in each of the STATES."""
        return [end - start for start, end in pairwise(self.edges)]


Track = list[Span]  # one SM's tasks, in order and never overlapping


class Stage(NamedTuple):
    """One op of one layer. It lasts from the previous stage's last end to its own, so stages tile a step."""

    layer: int
    op: Op
    start: float
    end: float
    spans: list[Span]


class TokenTimes(NamedTuple):
    """Per token, by the host's clock."""

    traced: float
    untraced: float


@dataclass(frozen=True)
class Trace:
    model: str
    backend: str
    hardware: str
    position: int  # of the traced step's input
    tracks: list[Track]  # equally many for each rank, one rank after another
    op_bytes: dict[Op, int]  # that the step cannot avoid reading, on all ranks
    # The emulator has neither of these, as its clock says nothing about speed.
    ceiling: float | None = None  # a plain read of all those bytes
    per_token: TokenTimes | None = None
    rows: int = 1  # of the batch
    ranks: Ranks = field(default_factory=Ranks)

    @cached_property
    def stages(self) -> list[Stage]:
        members: defaultdict[tuple[int, Op], list[Span]] = defaultdict(list)
        for track in self.tracks:
            for span in track:
                members[span.task.layer, span.task.op].append(span)
        stages, start = [], 0.0
        for (layer, op), spans in sorted(members.items()):
            end = max(start, *(span.end for span in spans))
            stages.append(Stage(layer, op, start, end, spans))
            start = end
        return stages

    @property
    def duration(self) -> float:
        return self.stages[-1].end

    @property
    def layer_bounds(self) -> list[tuple[float, float]]:
        """The start and end of each layer. The embedding and the head lie outside them."""
        starts = [stage.start for stage in self.stages if stage.op is Op.QKV]
        ends = self._last_ends(Op.DOWN, Op.EXPERT_DOWN, Op.SUM_DOWN)
        return list(zip(starts, ends.values(), strict=True))

    @property
    def routing_gaps(self) -> list[tuple[float, float]]:
        """In each layer with experts: from the end of OUT until the first SM turns to an expert's tile.

        Of several ranks, it is that of the last to end the sum after OUT.
        """
        if self.ranks.count > 1:
            return list(map(max, *(rank.routing_gaps for rank in self.by_rank)))
        ends = self._last_ends(Op.OUT, Op.SUM_OUT)
        return [
            (ends[stage.layer], min(span.ready for span in stage.spans))
            for stage in self.stages
            if stage.op is Op.EXPERT_GATE_UP
        ]

    @property
    def tracks_of_a_rank(self) -> int:
        return len(self.tracks) // self.ranks.count

    @cached_property
    def by_rank(self) -> list["Trace"]:
        """Each has only that rank's tracks."""
        each = self.tracks_of_a_rank
        firsts = range(0, len(self.tracks), each)
        return [replace(self, tracks=self.tracks[first : first + each], ranks=Ranks()) for first in firsts]

    @property
    def sum_wait(self) -> float:
        """How long the step's sums wait for their terms, each on its mean SM."""
        sums = (stage.spans for stage in self.stages if stage.op in SUMS)
        return sum(fmean(span.ready - span.start for span in spans) for spans in sums)

    @property
    def sees_waits(self) -> bool:
        """Torch has a track for each op in place of SMs, and all but its sums count as computing."""
        return self.backend != "torch"

    @property
    def names_in_a_rank(self) -> list[str]:
        if self.sees_waits:
            return [f"SM {index}" for index in range(self.tracks_of_a_rank)]
        return [track[0].task.op.name for track in self.by_rank[0].tracks]

    @property
    def track_names(self) -> list[str]:
        if self.ranks.count == 1:
            return self.names_in_a_rank
        return [f"rank {rank}, {name}" for rank in range(self.ranks.count) for name in self.names_in_a_rank]

    def _last_ends(self, *ops: Op) -> dict[int, float]:
        """By layer, of the last stage among these ops."""
        return {stage.layer: stage.end for stage in self.stages if stage.op in ops}
