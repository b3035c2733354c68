import time

import pytest

from legato.bench.timing import time_runners


def test_runners_take_turns_and_the_warm_up_is_dropped():
    calls = []

    def runner(name, durations):
        def run(prompt, new_tokens):
            calls.append((name, tuple(prompt)))
            first = time.perf_counter() + 100
            return first, first + durations.pop(0)

        return run

    runners = {"a": runner("a", [900, 30, 10, 80]), "b": runner("b", [900, 50, 50, 50])}
    timings = time_runners(runners, vocab=1000, prompt_tokens=8, new_tokens=11, repeats=3)
    assert [name for name, _ in calls] == ["a", "b"] * 4
    assert len({prompt for _, prompt in calls}) == 4
    assert vars(timings.per_token["a"]) == pytest.approx({"median": 3, "least": 1, "most": 8})
    assert timings.first_token["b"].median == pytest.approx(100, abs=1)
