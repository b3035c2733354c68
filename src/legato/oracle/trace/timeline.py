"""What a trace holds. Every time is in microseconds, counted from the start of the step."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, NamedTuple

from legato.model.graph import Node
from legato.oracle.ranks import Ranks

STATES = ("waiting for inputs", "waiting for weights or KV", "computing")
STATE_COLOURS = ("#f0a23c", "#a9cdea", "#1d4477")  # told apart by lightness as well as by hue
GAP_COLOUR = "#8a2be2"

_OUTSIDE_LAYERS = ("EMBED", "SUM_EMBED", "LISTEN", "HEAD_NORM", "HEAD", "SAMPLE")
_DRAFT_SECTIONS = ("CONTEXT_", "DRAFT_")


def label_of(node: Node[Any], label: str) -> str:
    """A trained draft's ops are told from the model's, and those of its context from those of its passes."""
    return label if node.section is None else _DRAFT_SECTIONS[node.section > 0] + label


class Task(NamedTuple):
    stage: int  # its place in the step
    label: str  # of that stage, such as QKV
    layer: int
    text: str  # for a reader
    first: int = 0
    count: int = 0  # type: ignore[assignment]  # hides tuple.count

    @property
    def is_sum(self) -> bool:
        return self.label.startswith("SUM_")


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
    label: str
    start: float
    end: float
    spans: list[Span]


class TokenTimes(NamedTuple):
    """Per token or round, by the host's clock."""

    traced: float
    untraced: float


@dataclass(frozen=True)
class Trace:
    model: str
    backend: str
    hardware: str
    position: int  # of the traced step's input
    tracks: list[Track]  # equally many for each rank, one rank after another
    op_bytes: dict[str, int]  # by label, those that the step cannot avoid reading, on all ranks
    # The emulator has neither of these, as its clock says nothing about speed.
    ceiling: float | None = None  # a plain read of all those bytes
    per_token: TokenTimes | None = None
    rows: int = 1  # of the batch
    ranks: Ranks = field(default_factory=Ranks)
    drafts: int = 0  # with any, the step is a round: a trained draft's passes, and then the model's

    @cached_property
    def stages(self) -> list[Stage]:
        by_stage: defaultdict[tuple[int, int, str], list[Span]] = defaultdict(list)
        for track in self.tracks:
            for span in track:
                by_stage[span.task.stage, span.task.layer, span.task.label].append(span)
        stages, start = [], 0.0
        for (_, layer, label), spans in sorted(by_stage.items()):
            end = max(start, *(span.end for span in spans))
            stages.append(Stage(layer, label, start, end, spans))
            start = end
        return stages

    @property
    def duration(self) -> float:
        return self.stages[-1].end

    @property
    def layer_bounds(self) -> list[tuple[float, float]]:
        """The start and end of each layer. The embedding, the head and any draft lie outside them."""
        of_model = (s for s in self.stages if not s.label.startswith(_DRAFT_SECTIONS))
        stages = (s for s in of_model if s.label not in _OUTSIDE_LAYERS)
        layers = ([*own] for _, own in groupby(stages, lambda stage: stage.layer))
        return [(own[0].start, own[-1].end) for own in layers]

    @property
    def routing_gaps(self) -> list[tuple[float, float]]:
        """In each layer with experts: from the end of OUT until the first SM turns to an expert's tile.

        Of several ranks, it is that of the last to end the sum after OUT.
        """
        if self.ranks.count > 1:
            return list(map(max, *(rank.routing_gaps for rank in self.by_rank)))
        starts = (stage.start for stage in self.stages if stage.label == "ROUTER")
        ends = (min(span.ready for span in s.spans) for s in self.stages if s.label == "EXPERT_GATE_UP")
        return list(zip(starts, ends, strict=True))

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
        sums = (stage.spans for stage in self.stages if stage.spans[0].task.is_sum)
        return sum(fmean(span.ready - span.start for span in spans) for spans in sums)

    @property
    def sees_waits(self) -> bool:
        """Torch has a track for each op in place of SMs, and all but its sums count as computing."""
        return self.backend != "torch"

    @property
    def names_in_a_rank(self) -> list[str]:
        if self.sees_waits:
            return [f"SM {index}" for index in range(self.tracks_of_a_rank)]
        return [track[0].task.label for track in self.by_rank[0].tracks]

    @property
    def track_names(self) -> list[str]:
        if self.ranks.count == 1:
            return self.names_in_a_rank
        return [f"rank {rank}, {name}" for rank in range(self.ranks.count) for name in self.names_in_a_rank]
