"""Streams that overlap, are dropped or fail, on a backend that runs one call at a time."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from legato import KernelError, SamplingParams

POOL_PAGES = 4
LONG = SamplingParams(max_tokens=None)


def prompt(length, token=9):
    return {"prompt_token_ids": [token] * length}


def tokens(pieces):
    return [token for piece in pieces for token in piece.token_ids]


def assert_idle(llm, backend):
    assert not backend.busy
    assert llm._scheduler.pages.free == POOL_PAGES


@pytest.fixture(scope="module")
def shared(scripted):
    return scripted()


def test_a_request_is_one_prefill_and_one_decode(scripted):
    llm, backend = scripted()
    llm.generate({"prompt_token_ids": [7, 8, 9]}, LONG)
    assert (backend.prefills, len(backend.draws)) == ([[7, 8]], 1)
    assert_idle(llm, backend)


def test_dropping_or_closing_a_stream_stops_it_at_once(shared):
    llm, backend = shared
    for _ in llm.stream(prompt(5), LONG):
        assert backend.busy
        break
    assert_idle(llm, backend)
    stream = llm.stream(prompt(5), LONG)
    next(stream)
    stream.close()
    assert_idle(llm, backend)


def test_the_backend_is_free_by_the_last_piece(shared):
    stream = shared[0].stream(prompt(5), SamplingParams(max_tokens=1))
    assert next(stream).finish_reason == "length"
    assert_idle(*shared)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, KernelError])
def test_the_engine_works_after_a_failure(scripted, failure):
    llm, backend = scripted()
    backend.say([70, failure(), 71, 72])
    with pytest.raises(failure):
        llm.generate(prompt(5), LONG)
    assert_idle(llm, backend)
    assert llm.generate(prompt(5), SamplingParams(max_tokens=2))[0].outputs[0].token_ids == [71, 72]


def test_a_stream_may_be_collected_in_the_middle_of_another_request(scripted):
    llm, backend = scripted()
    streams = [llm.stream(prompt(5), LONG)]
    next(streams[0])

    def collect(history):
        streams.clear()
        return 70

    backend.next_token = collect
    assert llm.generate(prompt(5), SamplingParams(max_tokens=1))[0].outputs[0].token_ids == [70]
    assert_idle(llm, backend)


def test_streams_that_fit_together_are_not_recomputed(scripted):
    llm, backend = scripted()
    pairs = zip(llm.stream(prompt(5), LONG), llm.stream(prompt(6), LONG), strict=False)
    assert len(list(islice(pairs, 100))) == 100
    assert [len(prefill) for prefill in backend.prefills] == [4, 5]


@settings(max_examples=40)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 63, 64, 65, 128, 200]), min_size=3, max_size=3),
    moves=st.lists(st.tuples(st.integers(0, 3), st.sampled_from([1, 2, 62, 64])), max_size=12),
)
def test_any_interleaving_gives_the_replies_of_running_alone(shared, lengths, moves):
    llm, backend = shared
    prompts = [prompt(length, token) for token, length in enumerate(lengths, 9)]
    streams, replies = [llm.stream(each, LONG) for each in prompts], [[], [], []]
    for index, count in moves:
        if index < len(streams):
            replies[index] += tokens(islice(streams[index], count))
        else:
            llm.logits([5] * 4 * count)
    for stream, reply in zip(streams, replies, strict=True):
        reply += tokens(stream)
    assert replies == [result.outputs[0].token_ids for result in llm.generate(prompts, LONG)]
    assert_idle(llm, backend)


def test_threads_get_the_replies_of_running_alone(shared):
    llm, backend = shared

    def reply(index):
        if index % 2:
            return tokens(llm.stream(prompt(100 + index), LONG))
        return llm.generate(prompt(100 + index), LONG)[0].outputs[0].token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(16))) == [reply(index) for index in range(16)]
    assert_idle(llm, backend)
