import pytest
from traced_tasks import traced_task

from legato.oracle.trace.clocks import align_ranks
from legato.oracle.trace.timeline import Span


def track(start, arrivals, clock=0):
    """DOWN and its sum in turn, by a clock that is `clock` µs ahead."""
    spans = []
    for arrival in arrivals:
        posted = start + 5
        spans.append(Span(traced_task("DOWN"), start + clock, start + clock, 2, posted + clock))
        spans.append(Span(traced_task("SUM_DOWN"), posted + clock, arrival + clock, 0, arrival + 1 + clock))
        start = arrival + 1
    return spans


@pytest.mark.parametrize("clock", [-1000, 7])
def test_ranks_meet_at_their_sums_though_one_starts_early_and_is_once_held_up(clock):
    first, second = (3, [10, 20, 30]), (0, [10, 24, 30])
    assert align_ranks([[track(*first, 50)], [track(*second, clock)]]) == [track(*first), track(*second)]
