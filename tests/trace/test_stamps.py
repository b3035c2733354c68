from dataclasses import replace

import numpy as np
import pytest
from plan.shapes import shape

from legato.errors import KernelError
from legato.oracle.trace.stamps import read_tracks
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

DATE = 1_790_000_000_123_456_789  # in nanoseconds, as the GPU's common clock counts
QUEUE = ["QKV", "OUT"]
# [task][warp][start, inputs ready, waiting for tiles, end], in µs.
TIMES = np.array([[[0, 1, 5, 8], [0, 3, 2, 10]], [[8, 14, 1, 21], [10, 12, 6, 20]]])
EXPECTED = np.array([[0, 3, 2, 10], [10, 14, 1, 21]])


def buffers(times, *, gigahertz=2.0, date=DATE, anchor=21.0):
    """What an SM writes for `times`, in a launch that began 1,000 µs before them."""
    stamps = np.rint(np.asarray(times) * 1e3 * [1, 1, gigahertz, 1]).astype(np.int64)
    stamps[..., [0, 1, 3]] += date
    clocks = [[date + round(time * 1e3), 10**7 + round(time * 1e3 * gigahertz)] for time in (-1000, anchor)]
    return stamps.astype(np.int32), np.array(clocks)


def decoded(*sms, queue=QUEUE):
    stamps, clocks = zip(*sms, strict=True)
    program = plan_unchecked(shape(), Machine(1))
    tasks = {program.stages[task.stage].label: task for task in program.queues[0]}
    queues = (tuple(tasks[label] for label in queue),) * len(sms)
    program = replace(program, machine=Machine(len(sms)), queues=queues)
    tracks = read_tracks(program, np.concatenate(stamps), np.stack(clocks))
    return [np.array([span[1:] for span in track]) for track in tracks]


def test_a_task_is_ready_with_its_last_warp_and_takes_that_warps_tile_wait():
    assert decoded(buffers(TIMES))[0] == pytest.approx(EXPECTED)


@pytest.mark.parametrize("boundary", [2**31, 2**32, 7 * 2**32])
@pytest.mark.parametrize("before", [1, 5_000, 9_500, 20_999])
def test_the_low_bits_may_wrap_anywhere(boundary, before):
    assert decoded(buffers(TIMES, date=boundary - before))[0] == pytest.approx(EXPECTED)


def test_the_low_bits_may_wrap_more_than_once_in_a_step():
    slow = 250_000
    assert decoded(buffers(TIMES * slow, anchor=21 * slow))[0] == pytest.approx(EXPECTED * slow)


def test_a_warp_may_end_after_the_anchor():
    assert decoded(buffers(TIMES, anchor=20))[0] == pytest.approx(EXPECTED)


def test_sms_with_different_rates_and_ends_share_one_axis():
    lag = np.array([0.064, 0.064, 0, 0.064])
    first, second = decoded(
        buffers(TIMES, gigahertz=1.98),
        buffers(TIMES + lag, gigahertz=1.5, anchor=23),
    )
    assert first == pytest.approx(EXPECTED, abs=1e-3)
    assert second == pytest.approx(EXPECTED + lag, abs=1e-3)


def test_idle_attention_is_left_out_and_the_three_states_never_exceed_a_task():
    queue = ["ATTEND", "MERGE", "SAMPLE"]
    times = [[[0, 8, 5, 10]], [[10, 10, 0, 11]], [[11, 11, 0, 21]]]
    assert decoded(buffers(times), queue=queue)[0] == pytest.approx(
        np.array([[0, 8, 2, 10], [11, 11, 0, 21]])
    )


def test_unwritten_clocks_are_an_error():
    stamps, clocks = buffers(TIMES)
    with pytest.raises(KernelError, match="clocks of SM 1 did not advance"):
        decoded((stamps, clocks), (stamps, 0 * clocks))
