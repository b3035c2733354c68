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
            assert adder.ready >= max(twin.start for twin in twins) - skew
