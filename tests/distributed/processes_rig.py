"""Finds the processes of ranks, and makes process groups of threads where a check needs no process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch.distributed as dist

from legato.distributed.process_group import ProcessGroup

PATIENCE = 120  # seconds, after which a wait counts as a hang


def followers_of(backend):
    """The Popen of each rank from 1 on."""
    return [*backend.group._processes.followers.values()]


def child_environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def has_ended(pid):
    """An orphan may stay a zombie, where nothing reaps them."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def on_each(work, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [*pool.map(work, ranks)]


@contextmanager
def process_groups_of_threads(nodes):
    """A connected process group for each rank, on real sockets."""
    store = dist.HashStore()
    process_groups = [ProcessGroup(rank, nodes, lambda: store) for rank in range(len(nodes))]
    on_each(ProcessGroup.connect, process_groups)
    try:
        yield process_groups
    finally:
        for processes in process_groups:
            processes.fail("the test is over")
            processes.shut_down()
