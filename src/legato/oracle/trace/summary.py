"""A trace in words and one table, for the terminal and for the charts."""

from legato.oracle.trace.breakdown import breakdown
from legato.oracle.trace.timeline import Trace

EMULATOR_CAVEAT = "Emulated: these times come from the emulator's schedule and say nothing about speed."


def summary(trace: Trace) -> str:
    paragraphs = [trace.model, setting(trace)], _aligned(table(trace)), key(trace), findings(trace)
    return "\n\n".join(map("\n".join, paragraphs))


def setting(trace: Trace) -> str:
    sms = "" if trace.backend == "torch" else f", SMs: {len(trace.tracks)}"
    return f"{trace.backend} backend on {trace.hardware}{sms}; the step at position {trace.position:,}"


def table(trace: Trace) -> list[list[str]]:
    """The headings, a row for each op, and the whole step."""
    headings = ["Op", "Stages", "Wall", "Read", "Above", "Each", "Tasks", "Inputs", "Weights", "Compute"]
    rows = [headings]
    for row in breakdown(trace):
        above = None if row.read is None else row.wall - row.read
        each = "" if above is None else f"{above / row.stages:,.2f}"
        times = _times(row.wall, row.read, above)
        rows.append([row.op.name, str(row.stages), *times, each, f"{row.workers:.0f}", *_times(*row.split)])
    above = trace.ceiling and trace.duration - trace.ceiling
    step = ["Step", str(len(trace.stages)), *_times(trace.duration, trace.ceiling, above)]
    rows.append(step + [""] * (len(headings) - len(step)))
    filled = [index for index in range(len(headings)) if rows[1][index]]
    return [[row[index] for index in filled] for row in rows]


def key(trace: Trace) -> list[str]:
    """What the table's columns mean."""
    lines = ["Times are µs over all layers. Wall: from the previous stage's last end to the op's own."]
    if trace.ceiling:
        lines.append("Read: its bytes at the ceiling. Above: the difference. Each: that, per stage.")
    if trace.backend == "torch":
        return [*lines, "Torch cannot see its waits, so each task counts as computing."]
    return [*lines, "Inputs, Weights (or KV), Compute: a mean task's two waits, and the rest of it."]


def findings(trace: Trace) -> list[str]:
    if trace.ceiling is None or trace.per_token is None:
        return [EMULATOR_CAVEAT]
    step_bytes, (traced, untraced) = sum(trace.op_bytes.values()), trace.per_token
    return [
        f"Read ceiling: {step_bytes / 1e6:,.1f} MB in {trace.ceiling:,.1f} µs "
        f"({step_bytes / trace.ceiling / 1e3:,.1f} GB/s), {trace.ceiling / trace.duration:.1%} of the step",
        f"Per token: {untraced:,.1f} µs untraced, {traced:,.1f} µs traced "
        f"(tracing costs {traced / untraced - 1:+.1%})",
    ]


def _times(*microseconds: float | None) -> list[str]:
    return ["" if time is None else f"{time:z,.1f}" for time in microseconds]


def _aligned(rows: list[list[str]]) -> list[str]:
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(name_width), *map(str.rjust, figures, widths)]).rstrip()
        for name, *figures in rows
    ]
