"""A trace as one self-contained web page. The files in web/ draw it from the data embedded here."""

import json
from importlib.resources import files
from string import Template

from legato.oracle.trace.summary import findings, key, setting, table
from legato.oracle.trace.timeline import GAP_COLOUR, STATE_COLOURS, STATES, Trace


def render_page(trace: Trace) -> bytes:
    template, style, script = (
        (files(__package__) / "web" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "gantt.js")
    )
    # Without a "<", no model's name can end the element that holds the data.
    data = json.dumps(_data(trace), separators=(",", ":")).replace("<", "\\u003c")
    return Template(template).substitute(style=style, script=script, data=data).encode()


def _data(trace: Trace) -> dict[str, object]:
    tracks = []
    for name, track in zip(trace.track_names, trace.tracks, strict=True):
        tasks = [span.task.text for span in track]
        edges = [round(edge, 3) for span in track for edge in span.edges]
        tracks.append({"name": name, "tasks": tasks, "edges": edges})
    return {
        "model": trace.model,
        "setting": setting(trace),
        "findings": findings(trace),
        "table": table(trace),
        "key": key(trace),
        "states": list(zip(STATES, STATE_COLOURS, strict=True)),
        "duration": trace.duration,
        "layers": [(index, *bounds) for index, bounds in enumerate(trace.layer_bounds)],
        "stages": [(stage.label, stage.start, stage.end) for stage in trace.stages],
        "gaps": trace.routing_gaps,
        "gapColour": GAP_COLOUR,
        "tracks": tracks,
        "namesInRank": trace.names_in_a_rank,
    }
