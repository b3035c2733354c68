"""What a trace holds. Every time is in microseconds, counted from the start of the step."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from legato.plan.abi import Op, Task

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
    tracks: list[Track]
    op_bytes: dict[Op, int]  # that the step cannot avoid reading
    # The emulator has neither of these, as its clock says nothing about speed.
    ceiling: float | None = None  # a plain read of all those bytes
    per_token: TokenTimes | None = None
    rows: int = 1  # of the batch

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
        ends = [stage.end for stage in self.stages if stage.op in (Op.DOWN, Op.EXPERT_DOWN)]
        return list(zip(starts, ends, strict=True))

    @property
    def routing_gaps(self) -> list[tuple[float, float]]:
        """In each layer with experts: from the end of OUT until the first SM turns to an expert's tile."""
        ends = {stage.layer: stage.end for stage in self.stages if stage.op is Op.OUT}
        return [
            (ends[stage.layer], min(span.ready for span in stage.spans))
            for stage in self.stages
            if stage.op is Op.EXPERT_GATE_UP
        ]

    @property
    def sees_waits(self) -> bool:
        """Torch has neither SMs nor a view of its waits: all is computing, on a track for each op."""
        return self.backend != "torch"

    @property
    def track_names(self) -> list[str]:
        if self.sees_waits:
            return [f"SM {index}" for index in range(len(self.tracks))]
        return [track[0].task.op.name for track in self.tracks]
