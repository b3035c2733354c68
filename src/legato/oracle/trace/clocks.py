"""Puts ranks that have clocks of their own on one time axis."""

import statistics
from collections.abc import Sequence

from legato.oracle.trace.timeline import Span, Track


def align_ranks(ranks: Sequence[Sequence[Track]]) -> list[Track]:
    """A sum's last term reaches every rank at nearly the same moment, whichever rank is late.

    So the median difference between those moments is that between the clocks, to within a link's latency.
    """
    arrivals = [[span.ready for track in own for span in track if span.task.is_sum] for own in ranks]
    leads = [statistics.median(a - b for a, b in zip(own, arrivals[0], strict=True)) for own in arrivals]
    origin = min(track[0].start - lead for own, lead in zip(ranks, leads, strict=True) for track in own)
    return [
        [_earlier(span, lead + origin) for span in track]
        for own, lead in zip(ranks, leads, strict=True)
        for track in own
    ]


def _earlier(span: Span, by: float) -> Span:
    return span._replace(start=span.start - by, ready=span.ready - by, end=span.end - by)
