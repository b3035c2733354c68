from functools import partial

import pytest

from legato.bench.batch import Stream, steady_part
from legato.bench.report import Runs, Seconds
from legato.bench.timing import Timing, time_runners
from legato.bench.workload import Prompts
from legato.errors import InputError


def test_runners_take_turns_and_the_warm_up_is_dropped():
    calls = []

    def runner(name, durations):
        def run(prompt, new_tokens):
            calls.append((name, tuple(prompt)))
            return Timing(100, durations.pop(0))

        return run

    runners = {"a": runner("a", [900, 3, 1, 8]), "b": runner("b", [900, 5, 5, 5])}
    timings = time_runners(runners, partial(Prompts(range(1000), 0).fresh, 8), Runs(11, 3))
    assert [name for name, _ in calls] == ["a", "b"] * 4
    assert len({prompt for _, prompt in calls}) == 8
    assert timings.per_token["a"] == Seconds(median=3, least=1, most=8)
    assert timings.first_token["b"].median == 100


def test_a_batch_has_every_sequence_at_its_own_position():
    lengths = {len(prompt) for prompt in Prompts(range(1000), 0).batch(64)}
    assert (len(lengths), min(lengths), max(lengths)) == (64, 32, 256)


@pytest.mark.parametrize("lag", [-0.01, 0.01])
def test_the_start_and_the_tail_of_a_batch_do_not_count(lag):
    early = Stream([], [0, 1, 50, 52, 54, 56, 58])
    late = Stream([], [time + lag for time in (50, 52, 54, 56, 58, 59, 60)])
    assert steady_part([early, late]).step_seconds == pytest.approx(2)


def test_a_step_of_rotating_batches_gives_every_sequence_a_token():
    turns = [Stream([], [time for time in range(64) if time // 4 % 2 == turn]) for turn in (0, 1)]
    assert steady_part(turns).step_seconds == pytest.approx(2)


def test_sequences_that_never_overlap_are_no_batch():
    with pytest.raises(InputError, match="never all decoded at once"):
        steady_part([Stream([], [0, 1]), Stream([], [2, 3])])
