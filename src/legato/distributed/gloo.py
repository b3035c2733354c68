"""Gloo groups of our own, which leave torch.distributed's default group to the user."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from legato.distributed.messages import decode, encode

# For waits that only another rank's death should end. Gloo has no "never", and a timeout closes its sockets.
FOREVER = timedelta(days=3650)
_POLL = timedelta(seconds=0.1)

_FRAME_BYTES = 8192  # holds nearly every message, which then takes one collective
_LENGTH_BYTES = 8
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")

_Result = TypeVar("_Result")


def open_gloo(store: Store, name: str, rank: int, size: int, loopback: bool) -> Any:
    """It blocks until every rank has called it."""
    gloo: Any = dist.ProcessGroupGloo
    if not loopback:  # torch finds the interface, and heeds GLOO_SOCKET_IFNAME
        return gloo(PrefixStore(name, store), rank, size, FOREVER)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], FOREVER
    return gloo(PrefixStore(name, store), rank, size, options)


def interruptibly(connect: Callable[[], _Result], check: Callable[[], None]) -> _Result:
    """Run a rendezvous, which would wait on for a dead rank, and abandon it if `check` raises."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(connect())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="legato-rendezvous", daemon=True).start()
    while not wait([future], _POLL.total_seconds()).done:
        check()
    return future.result()


def abandon(gloo: object) -> None:
    """Never destroy it: its destructor would wait for a collective that cannot end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))


class GlooChannel:
    """Carries messages, and tensors by way of the host. A lost connection raises RuntimeError."""

    def __init__(self, gloo: Any, check: Callable[[], None]) -> None:
        self._gloo, self._check = gloo, check
        self._rank, self._size = gloo.rank(), gloo.size()
        self._is_stuck = False

    def send(self, message: object, timeout: timedelta = FOREVER) -> None:
        """From rank 0. It returns once all the others are listening, so it never runs far ahead of them."""
        frame, rest = _framed(message)
        # A broadcast would wait for only some ranks, and the wait for a plain send cannot be interrupted.
        self._wait(self._gloo.scatter([torch.empty_like(frame)], [[frame] * self._size]), timeout)
        if len(rest):
            self._wait(self._gloo.broadcast([rest]))

    def receive(self, kind: Any) -> Any:
        """Sleeps until rank 0 tells something of that type."""
        frame = torch.empty(_FRAME_BYTES, dtype=torch.uint8)
        self._gloo.scatter([frame], []).wait()
        rest = frame.new_empty(_overflow(frame))
        if len(rest):
            self._wait(self._gloo.broadcast([rest]))
        return _unframed(frame, rest, kind)

    def collect(self, value: object, kind: Any) -> list[Any]:
        frame, rest = _framed(value)
        frames = self.all_gather(frame)
        rests = frames[:, :0]
        if longest := max(map(_overflow, frames)):
            rests = self.all_gather(torch.cat([rest, rest.new_zeros(longest - len(rest))]))
        return [_unframed(*each, kind) for each in zip(frames, rests, strict=True)]

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[rank, ...]."""
        gathered = torch.empty(self._size, tensor.nbytes, dtype=torch.uint8)
        self._wait(self._gloo.allgather([[*gathered]], [_host_bytes(tensor)]))
        return gathered.view(tensor.dtype).view(self._size, *tensor.shape).to(tensor.device)

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Row r goes to rank r, and row r of the result comes from it."""
        received = torch.empty(parts.nbytes, dtype=torch.uint8)
        self._wait(self._gloo.alltoall_base(received, _host_bytes(parts), [], []))
        return received.view(parts.dtype).view(parts.shape).to(parts.device)

    def close(self, in_step: bool) -> None:
        if self._is_stuck or not in_step:
            abandon(self._gloo)
        self._gloo = None

    def _wait(self, work: dist.Work, timeout: timedelta = FOREVER) -> None:
        """Gloo never ends a transfer whose peer died in the middle of it, so this keeps checking."""
        deadline = time.monotonic() + timeout.total_seconds()
        while True:
            try:
                work.wait(_POLL)  # unlike that of a send or receive, this timeout harms nothing
            except RuntimeError:
                self._check()
                if not work.is_completed():
                    if time.monotonic() > deadline:
                        self._is_stuck = True
                        raise
                    continue
                work.wait()
            return


def _host_bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


def _framed(message: object) -> tuple[Tensor, Tensor]:
    """A frame of fixed size that begins with the message's length, and whatever did not fit."""
    encoded = encode(message)
    data = bytearray(max(_FRAME_BYTES, _LENGTH_BYTES + len(encoded)))
    data[:_LENGTH_BYTES] = len(encoded).to_bytes(_LENGTH_BYTES)
    data[_LENGTH_BYTES : _LENGTH_BYTES + len(encoded)] = encoded
    whole = torch.frombuffer(data, dtype=torch.uint8)
    return (whole, _NOTHING) if len(data) == _FRAME_BYTES else (whole[:_FRAME_BYTES], whole[_FRAME_BYTES:])


def _overflow(frame: Tensor) -> int:
    return max(0, _LENGTH_BYTES + int.from_bytes(frame.numpy()[:_LENGTH_BYTES].data) - _FRAME_BYTES)


def _unframed(frame: Tensor, rest: Tensor, kind: Any) -> Any:
    whole = (torch.cat([frame, rest]) if len(rest) else frame).numpy().data
    return decode(whole[_LENGTH_BYTES : _LENGTH_BYTES + int.from_bytes(whole[:_LENGTH_BYTES])], kind)
