"""A trace as Chrome trace events, which Perfetto opens."""

import json
import math
from collections.abc import Iterator
from itertools import pairwise

from legato.oracle.trace.summary import EMULATOR_CAVEAT, summary
from legato.oracle.trace.timeline import STATES, Span, Trace

_PROCESS = 1
_STAGES_THREAD = 1  # the SMs follow

_Event = dict[str, object]


def render_events(trace: Trace) -> bytes:
    document = {"traceEvents": list(_events(trace)), "displayTimeUnit": "ns", "summary": summary(trace)}
    return json.dumps(document, separators=(",", ":")).encode()


def _events(trace: Trace) -> Iterator[_Event]:
    title = f"{trace.model}. {EMULATOR_CAVEAT}" if trace.backend == "emulator" else trace.model
    yield {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": title}}
    for thread, name in enumerate(["Stages", *trace.track_names], _STAGES_THREAD):
        yield {"ph": "M", "pid": _PROCESS, "tid": thread, "name": "thread_name", "args": {"name": name}}
    for stage in trace.stages:
        yield from _slice(_STAGES_THREAD, stage.label, stage.start, stage.end, layer=stage.layer)
    if gaps := trace.routing_gaps:
        last = _STAGES_THREAD + 1 + len(trace.tracks)
        yield {"ph": "M", "pid": _PROCESS, "tid": last, "name": "thread_name", "args": {"name": "Routing"}}
        for start, end in gaps:
            yield from _slice(last, "routing gap", start, end)
    for thread, track in enumerate(trace.tracks, _STAGES_THREAD + 1):
        for span in track:
            yield from _task_slices(thread, span)


def _task_slices(thread: int, span: Span) -> Iterator[_Event]:
    """The task comes first, so that a state just as long still nests inside it."""
    task = span.task
    details = {"layer": task.layer, "first": task.first, "count": task.count}
    yield from _slice(thread, task.label, span.start, span.end, **details)
    for state, (start, end) in zip(STATES, pairwise(span.edges), strict=True):
        yield from _slice(thread, state, start, end)


def _slice(thread: int, name: str, start: float, end: float, **details: int) -> Iterator[_Event]:
    """Perfetto counts whole nanoseconds. Rounding the ends, not the length, keeps neighbours apart."""
    first, last = round(start * 1e3), round(end * 1e3)
    if last > first:
        times = {"ts": _microseconds(first), "dur": _microseconds(last - first)}
        event: _Event = {"ph": "X", "pid": _PROCESS, "tid": thread, "name": name, **times}
        yield event | {"args": details} if details else event


def _microseconds(nanoseconds: int) -> float:
    """Some versions of Perfetto truncate, so the way back must not fall short of `nanoseconds`."""
    nearest = nanoseconds / 1e3
    return nearest if nearest * 1e3 >= nanoseconds else math.nextafter(nearest, math.inf)
