"""The timer of `legato bench --ops`, on a model of a GPU's queue."""

from types import SimpleNamespace

import pytest
import torch

from legato.bench import op_timing
from legato.errors import KernelError

FLUSH_MS = 0.17


class Queue:
    """The host's clock, and the time at which the GPU will have done all that is queued. In milliseconds."""

    def __init__(self):
        self.host = self.gpu = 0.0
        self.flushes = 0

    def launch(self, host, gpu):
        self.host += host
        self.gpu = max(self.gpu, self.host) + gpu

    def flush(self):
        self.flushes += 1
        self.launch(0.005, FLUSH_MS)

    def synchronize(self):
        self.host = max(self.host, self.gpu)


@pytest.fixture
def queue(monkeypatch):
    queue = Queue()

    class Event(SimpleNamespace):
        def record(self):
            queue.launch(0.005, 0)
            self.time = queue.gpu

        def query(self):
            return self.time <= queue.host

        def elapsed_time(self, end):
            assert end.query()
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", queue.synchronize)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(zero_=queue.flush))
    return queue


@pytest.mark.parametrize("hosts", [(0.02, 0.02), (0.7, 0.1), (0.1, 0.7), (9, 9)])
def test_no_runner_is_charged_for_its_host(queue, hosts):
    runners = {"ours": lambda: queue.launch(hosts[0], 0.3), "peer": lambda: queue.launch(hosts[1], 0.4)}
    assert op_timing.median_seconds(runners, 5) == pytest.approx({"ours": 3e-4, "peer": 4e-4})


def test_a_long_case_rests_for_one_flush(queue):
    op_timing.median_seconds({"long": lambda: queue.launch(0.7, 5)}, 5)
    assert queue.flushes == 6


def test_a_runner_that_waits_for_the_gpu_gets_no_figure(queue):
    with pytest.raises(KernelError, match="waits for the GPU"):
        op_timing.median_seconds({"waiting": queue.synchronize}, 5)
