"""A trace as a picture: the whole step, and below it two layers up close."""

import io
import re
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch, Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from legato.oracle.trace.summary import findings, setting
from legato.oracle.trace.timeline import GAP_COLOUR, STATE_COLOURS, STATES, Trace, Track

_INCHES = (11, 7.2)
_DPI = 160
_LEFT, _WIDTH = 0.07, 0.9  # of the charts, as fractions of the picture
_COLUMNS = round(_INCHES[0] * _DPI * _WIDTH)
_CLOSE_LAYERS = 2
_INK, _QUIET, _ACCENT = "#1c2430", "#5d6877", "#d1204a"
_BAND_COLOURS = ("#eef1f5", "#d9dee6")

_Window = tuple[float, float]
_Interval = tuple[str, float, float]  # a label, a start and an end


def render_picture(trace: Trace) -> bytes:
    figure = Figure(figsize=_INCHES, dpi=_DPI)
    heading_bottom = _write_heading(figure, trace)

    layers = trace.layer_bounds
    overview = [(str(index), *bounds) for index, bounds in enumerate(layers)]
    overview += [(stage.label, stage.start, stage.end) for stage in trace.stages if stage.label == "HEAD"]
    whole = _draw_tracks(
        figure, trace, (0, trace.duration), bottom=0.61, height=min(0.19, heading_bottom - 0.65)
    )
    _draw_band(whole, "layer", overview, height=0.03)

    first = max(0, (len(layers) - _CLOSE_LAYERS) // 2)
    shown = layers[first : first + _CLOSE_LAYERS]
    window = shown[0][0], shown[-1][1]
    close = _draw_tracks(figure, trace, window, bottom=0.095, height=0.365)
    stages = [(re.sub("^(EXPERT|SUM)_", "\\1\n", s.label), s.start, s.end) for s in trace.stages]
    band = _draw_band(close, "op", stages, height=0.082)
    _mark_window(whole, band, window)

    patches = [Patch(color=colour, label=state) for state, colour in zip(STATES, STATE_COLOURS, strict=True)]
    if gaps := trace.routing_gaps:
        band.broken_barh([(start, end - start) for start, end in gaps], (0, 0.08), facecolor=GAP_COLOUR)
        patches.append(Patch(color=GAP_COLOUR, label="routing gap"))
    figure.legend(handles=patches, loc="lower center", ncols=len(patches), frameon=False, labelcolor=_INK)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _write_heading(figure: Figure, trace: Trace) -> float:
    """Returns where it ends, as a fraction of the picture's height."""
    # A dollar sign in a name would otherwise start a formula.
    figure.text(_LEFT, 0.975, trace.model, va="top", size=14, weight="bold", color=_INK, parse_math=False)
    lines = "\n".join([setting(trace), *findings(trace)])
    text = figure.text(_LEFT, 0.937, lines, va="top", size=9, color=_QUIET, linespacing=1.4, parse_math=False)
    return float(text.get_window_extent().y0 / figure.bbox.height)


def _draw_tracks(figure: Figure, trace: Trace, window: _Window, bottom: float, height: float) -> Axes:
    axes = figure.add_axes((_LEFT, bottom, _WIDTH, height))
    bounds = np.linspace(*window, _COLUMNS + 1)
    pixels = np.stack([_pixels(track, bounds) for track in trace.tracks])
    axes.imshow(pixels, extent=(*window, len(pixels) - 0.5, -0.5), aspect="auto", interpolation="nearest")
    axes.xaxis.set_major_formatter("{x:,.10g} µs")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5]))
    if trace.ranks.count > 1:
        ranks, each = range(trace.ranks.count), trace.tracks_of_a_rank
        axes.set_yticks([(rank + 0.5) * each - 0.5 for rank in ranks], [f"rank {rank}" for rank in ranks])
        axes.hlines([rank * each - 0.5 for rank in ranks[1:]], *window, color=_INK, linewidth=0.6)
    elif trace.sees_waits:
        axes.set_ylabel("SM", size=9, color=_QUIET)
    else:
        axes.set_yticks(range(len(pixels)), trace.track_names)
    axes.tick_params(labelsize=8, colors=_QUIET)
    axes.spines[:].set_visible(False)
    return axes


def _pixels(track: Track, bounds: NDArray[np.float64]) -> NDArray[np.uint8]:
    """The colour between each two `bounds`, mixed from the states there: many are thinner than a pixel."""
    edges = np.array([span.edges for span in track]).ravel()
    states = np.arange(len(edges) - 1) % (len(STATES) + 1)  # the last is the gap between two tasks
    ink = 1 - np.array([*map(to_rgb, STATE_COLOURS), to_rgb("white")])
    ink_so_far = np.cumsum(np.vstack([np.zeros(3), ink[states] * np.diff(edges)[:, None]]), axis=0)
    channels = [np.diff(np.interp(bounds, edges, channel)) / np.diff(bounds) for channel in ink_so_far.T]
    return np.rint(255 * (1 - np.stack(channels, axis=1))).astype(np.uint8)


def _draw_band(chart: Axes, title: str, intervals: Iterable[_Interval], height: float) -> Axes:
    """A ribbon above the chart, with the labels that fit, level or upright."""
    band = chart.figure.add_axes((_LEFT, chart.get_position().y1 + 0.003, _WIDTH, height))
    first, last = chart.get_xlim()
    band.set_xlim(first, last)
    band.set_ylim(0, 1)
    band.set_axis_off()
    band.text(-0.008, 0.5, title, transform=band.transAxes, ha="right", va="center", size=8, color=_QUIET)
    for index, (name, start, end) in enumerate(intervals):
        if start < last and end > first:
            band.axvspan(start, end, color=_BAND_COLOURS[index % 2], linewidth=0)
            label = band.text((start + end) / 2, 0.5, name, ha="center", va="center", size=7.5, color=_INK)
            room = (end - start) / (last - first) * _COLUMNS
            if label.get_window_extent().width > room:
                label.set_rotation(90)
            extent = label.get_window_extent()
            label.set_visible(extent.width <= room and extent.height <= band.bbox.height)
    return band


def _mark_window(whole: Axes, close: Axes, window: _Window) -> None:
    """Frames the window in the whole step, and leads from it to the close view."""
    start, end = window
    in_whole = whole.get_xaxis_transform()
    whole.add_patch(
        Rectangle((start, 0), end - start, 1, transform=in_whole, fill=False, color=_ACCENT, clip_on=False)
    )
    for side, time in enumerate(window):
        lead = ConnectionPatch(
            (time, -0.16), (side, 1), in_whole, close.transAxes, color=_ACCENT, linewidth=0.6
        )
        whole.figure.add_artist(lead)
