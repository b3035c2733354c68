"""The collectives and lifelines of processes. Threads stand in for them, as those need no imports."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import pytest
import torch
from ranks.processes_rig import DEATH_SECONDS, crews_of_threads, in_time, on_each
from server.harness import wait_until

from legato.backends.ranks.group import Order, add_in_order
from legato.backends.ranks.processes import Opening, ProcessRanks, follow_orders, lead_processes
from legato.errors import DeviceError

CPU = torch.device("cpu")


@pytest.fixture
def groups():
    with crews_of_threads([0, 0, 0]) as crews:
        yield [ProcessRanks(crew, Opening([CPU] * 3, None, None)) for crew in crews]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(), (5, 7), (401, 499)], ids=str)
def test_every_rank_gets_the_bits_of_the_ordered_sum(groups, shape, dtype):
    terms = torch.randn(*shape, 3, generator=torch.Generator().manual_seed(0)).to(dtype).unbind(-1)
    for total in on_each(lambda group: group.sum(terms[group.rank]), groups):
        assert torch.equal(total, add_in_order(terms))


def test_values_of_any_length_are_collected(groups):
    values = [None, "long" * 9000, [*range(4000)]]
    assert on_each(lambda group: group.collect(values[group.rank]), groups) == [values] * 3


def test_a_collective_ends_with_the_cause_of_a_rank_that_never_joins_it(groups):
    threading.Timer(0.2, groups[2].fail, ["rank 2 failed: no memory"]).start()

    def wait_in_vain(group):
        with pytest.raises(DeviceError, match=r"^rank 2 failed: no memory$"):
            group.sum(torch.ones(4))

    with in_time():
        on_each(wait_in_vain, groups[:2])


def test_an_order_that_nobody_hears_ends_with_the_failure(groups):
    """The sockets of its channel stay open, as they do when a node vanishes."""
    threading.Timer(0.2, groups[1].fail, ["rank 1 failed: it is stuck"]).start()
    with in_time(), pytest.raises(DeviceError, match="it is stuck"), groups[0].leading(Order(id, (), {})):
        pytest.fail("the order was passed on")


def refuse_to_load(group):
    raise MemoryError("for the weights")


def test_a_follower_s_error_interrupts_the_load_of_rank_0():
    def load_slowly(group):
        for _ in range(100 * DEATH_SECONDS):
            torch.zeros(1)
            time.sleep(0.01)

    with crews_of_threads([0, 0]) as (leader, follower), ThreadPoolExecutor() as pool, in_time():
        pool.submit(follow_orders, follower)
        with pytest.raises(DeviceError, match=r"^rank 1 failed: MemoryError: for the weights$"):
            lead_processes(leader, Opening([CPU] * 2, refuse_to_load, None), load_slowly)


def test_between_nodes_silence_counts_as_death(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    monkeypatch.setattr("legato.backends.ranks.lifeline.SILENCE", timedelta(seconds=1.5))
    beats, thawed = count(), threading.Event()
    with crews_of_threads([0, 0, 1]) as (leader, near, far):
        frozen = far._lifelines[0]._thread

        def pause(seconds, sleep=time.sleep):
            if threading.current_thread() is frozen and next(beats) == 3:
                assert not leader.failure
                thawed.wait()
            sleep(seconds)

        monkeypatch.setattr("time.sleep", pause)
        wait_until(lambda: near.failure, DEATH_SECONDS)
        thawed.set()
        assert next(beats) > 3
        assert near.failure.startswith("rank 2 has not answered")
