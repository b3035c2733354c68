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

from legato.distributed.group import Group, Ranked, Rpc, describe_failure

_Value = TypeVar("_Value")
_Backend = TypeVar("_Backend", bound=Ranked)


class _Shared:
    """What the threads meet through."""

    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size)
        self.values: list[Any] = [None] * size
        self.rpcs: list[SimpleQueue[tuple[Rpc, Any] | None]] = [SimpleQueue() for _ in range(size)]
        self.threads: list[threading.Thread] = []
        self.pid = os.getpid()


class _ThreadGroup(Group):
    """On a GPU all queue their work on the leader's stream, which orders it as the barriers do."""

    in_one_launch = True

    def __init__(self, rank: int, shared: _Shared, device: torch.device) -> None:
        super().__init__()
        self.rank, self.size = rank, len(shared.values)
        self._shared, self._device = shared, device
        self.watch(lambda _: shared.barrier.abort())

    def collect(self, value: _Value, kind: Any = Any) -> list[_Value]:
        shared = self._shared
        shared.values[self.rank] = value
        shared.barrier.wait()
        values = shared.values[:]
        shared.barrier.wait()  # or the next value could replace this one too soon
        return values

    def gather(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.collect(tensor.clone())  # its owner may go on to overwrite it

    def close(self) -> None:
        if os.getpid() != self._shared.pid:  # a forked child has none of the threads, but the locks they held
            return
        self._shared.barrier.abort()
        for rpcs in self._shared.rpcs:
            rpcs.put(None)
        if threading.current_thread() not in self._shared.threads:
            for thread in self._shared.threads:
                thread.join()

    def follow(self, leader: Group, open_rank: Callable[[Group], Ranked]) -> None:
        try:
            backend = open_rank(self)
            self.collect(None)
            while told := self._shared.rpcs[self.rank].get():
                (call, args, kwargs), stream = told
                with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
                    call(backend, *args, **kwargs)
                self.collect(None)
        except threading.BrokenBarrierError:
            pass  # another rank has told why
        except BaseException as error:
            leader.fail(describe_failure(self.rank, error))

    def _send(self, rpc: Rpc) -> None:
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        for rpcs in self._shared.rpcs[1:]:
            rpcs.put((rpc, stream))

    def _finish_rpc(self) -> None:
        self.collect(None)


def lead_threads(size: int, device: torch.device, open_rank: Callable[[Group], _Backend]) -> _Backend:
    """The backend of rank 0. The other ranks end when it is dropped."""
    shared = _Shared(size)
    leader, *followers = [_ThreadGroup(rank, shared, device) for rank in range(size)]
    for group in followers:
        name = f"legato-rank-{group.rank}"
        shared.threads.append(
            threading.Thread(target=group.follow, args=[leader, open_rank], name=name, daemon=True)
        )
        shared.threads[-1].start()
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
