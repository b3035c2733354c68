"""Ranks as threads of one process, whose kernels are the parts of one launch."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from legato.distributed.group import Group, Order, Ranked, describe_failure

_Value = TypeVar("_Value")
_Backend = TypeVar("_Backend", bound=Ranked)


class _Table:
    """Where the threads meet."""

    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size)
        self.values: list[Any] = [None] * size
        self.orders: list[SimpleQueue[tuple[Order, Any] | None]] = [SimpleQueue() for _ in range(size)]
        self.threads: list[threading.Thread] = []
        self.pid = os.getpid()


class _ThreadGroup(Group):
    """On a GPU all queue their work on the leader's stream, which orders it as the barriers do."""

    in_one_launch = True

    def __init__(self, rank: int, table: _Table, device: torch.device) -> None:
        super().__init__()
        self.rank, self.size = rank, len(table.values)
        self._table, self._device = table, device
        self.watch(lambda _: table.barrier.abort())

    def collect(self, value: _Value, kind: Any = Any) -> list[_Value]:
        table = self._table
        table.values[self.rank] = value
        table.barrier.wait()
        values = table.values[:]
        table.barrier.wait()  # or the next value could replace this one too soon
        return values

    def gather(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.collect(tensor.clone())  # its owner may go on to overwrite it

    def close(self) -> None:
        if os.getpid() != self._table.pid:  # a forked child has none of the threads, but the locks they held
            return
        self._table.barrier.abort()
        for orders in self._table.orders:
            orders.put(None)
        if threading.current_thread() not in self._table.threads:
            for thread in self._table.threads:
                thread.join()

    def follow(self, leader: Group, open_rank: Callable[[Group], Ranked]) -> None:
        try:
            backend = open_rank(self)
            self.collect(None)
            while told := self._table.orders[self.rank].get():
                (call, args, kwargs), stream = told
                with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
                    call(backend, *args, **kwargs)
                self.collect(None)
        except threading.BrokenBarrierError:
            pass  # another rank has told why
        except BaseException as error:
            leader.fail(describe_failure(self.rank, error))

    def _tell(self, order: Order) -> None:
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        for orders in self._table.orders[1:]:
            orders.put((order, stream))

    def _finish_order(self) -> None:
        self.collect(None)


def lead_threads(size: int, device: torch.device, open_rank: Callable[[Group], _Backend]) -> _Backend:
    """The backend of rank 0. The other ranks end when it is dropped."""
    table = _Table(size)
    leader, *followers = [_ThreadGroup(rank, table, device) for rank in range(size)]
    for group in followers:
        name = f"legato-rank-{group.rank}"
        table.threads.append(
            threading.Thread(target=group.follow, args=[leader, open_rank], name=name, daemon=True)
        )
        table.threads[-1].start()
    try:
        backend = open_rank(leader)
        leader.collect(None)
    except BaseException as error:
        leader.close()
        if isinstance(error, threading.BrokenBarrierError):
            leader.check()
        raise
    weakref.finalize(backend, leader.close)
    return backend
