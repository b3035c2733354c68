"""What must hold of a kernel's trace of several ranks."""


def assert_sums_wait_for_every_rank(trace, skew):
    """No sum has its terms before every rank's SM has begun to make them. `skew` is of the clocks, in µs."""
    sums = [index for index, stage in enumerate(trace.stages) if stage.label.startswith("SUM_")]
    assert len(sums) == 1 + 2 * len(trace.layer_bounds)
    for index in sums:
        makers, adders = trace.stages[index - 1].spans, trace.stages[index].spans
        for adder in adders:
            twins = [maker for maker in makers if maker.task.first == adder.task.first]
            assert len(twins) == trace.ranks.count
            assert adder.ready >= max(_begun(trace, twin) for twin in twins) - skew


def _begun(trace, span):
    """A span starts with its SM's last warp. On a rank that holds no selected expert, another warp may have
    posted its zeros by then: it meets no barrier after that of ROUTE.
    """
    if span.task.label != "EXPERT_DOWN" or not trace.ranks.expert_parallel or span.tile_wait:
        return span.start
    track = next(track for track in trace.tracks if any(own is span for own in track))
    return next(own.start for own in track if (own.task.label, own.task.layer) == ("ROUTE", span.task.layer))
