"""The processes of a split model's ranks. They serve one model at a time, and if one fails, all end."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial

import torch
from torch._C._distributed_c10d import Store

from legato.distributed.gloo import GlooChannel, interruptibly, open_gloo
from legato.distributed.group import FailureState, describe_failure
from legato.distributed.heartbeat import SILENCE, Heartbeat
from legato.errors import DeviceError

SHUTDOWN_WAIT = timedelta(seconds=5)  # how long rank 0 waits for a follower to let go

_CAUSE = "cause"  # the key of the first failure, which a rank stores before it cuts its heartbeats


class ProcessGroup(FailureState):
    """One rank's connections to the other processes. Rank 0 has a heartbeat with each follower.

    A `Group` is the ranks of one model. Under torchrun, one process group carries several of those in turn.
    """

    def __init__(self, rank: int, nodes: Sequence[int], open_store: Callable[[], Store]) -> None:
        """`nodes` has each rank's."""
        super().__init__()
        self.rank, self.size, self.nodes = rank, len(nodes), nodes
        self.on_one_node = len(set(nodes)) == 1  # then no rank listens beyond loopback
        self.open_store = open_store  # a store that waits for one thread may hold up all others
        self._is_shut_down = False
        self._store = open_store()
        self._heartbeats: list[Heartbeat] = []
        self._channel: GlooChannel | None = None
        self._is_ending = False  # heartbeats that break from now on are no news
        self._has_failed = threading.Event()
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """A forked child shares the sockets, and must leave them alone."""
        return os.getpid() != self._pid

    @property
    def channel(self) -> GlooChannel:
        if self._channel is None:
            raise DeviceError(self.failure or "the other ranks have ended")
        return self._channel

    def connect(self) -> None:
        self._channel, self._heartbeats = interruptibly(self._rendezvous, self._check_absent)
        for heartbeat in self._heartbeats:
            heartbeat.start()

    def fail(self, cause: str) -> None:
        """Tell every rank. One that has already failed has the last word."""
        if not (self.failure or self._is_shut_down):
            with suppress(RuntimeError):  # the store may have gone with a rank
                cause = self._store.compare_set(_CAUSE, "", cause).decode()
            self._end(cause)

    @contextmanager
    def explaining_losses(self) -> Iterator[None]:
        """A collective knows only that a connection broke. In a moment, a heartbeat will know why."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if not (self._is_shut_down or self._has_failed.wait(SILENCE.total_seconds() + 1)):
                self.fail(describe_failure(self.rank, error))
            if self.failure:
                raise DeviceError(self.failure) from None
            raise

    def shut_down(self) -> None:
        """Part in good order, unless a rank has failed. Rank 0 begins."""
        if self._is_shut_down or self.is_inherited:
            return
        self._is_shut_down = True
        if self.rank == 0 and self._channel and not self.failure:
            with suppress(RuntimeError):
                self._channel.send(None, SHUTDOWN_WAIT)
            for heartbeat in self._heartbeats:  # were it cut first, a follower might take that for a death
                heartbeat.join(SHUTDOWN_WAIT.total_seconds())
        for heartbeat in self._heartbeats:
            heartbeat.cut()
            heartbeat.join(SHUTDOWN_WAIT.total_seconds())
        if self._channel:
            self._channel.close(in_step=not self.failure)
        self._channel, self._heartbeats = None, []

    def release(self) -> None:
        """Its model has been closed."""

    def _check_absent(self) -> None:
        """Raise if a rank will never come to the rendezvous."""

    def _describe_death(self, rank: int) -> str:
        return f"rank {rank} died"

    def _rendezvous(self) -> tuple[GlooChannel, list[Heartbeat]]:
        store, loopback = self.open_store(), self.on_one_node
        channel = GlooChannel(open_gloo(store, "channel", self.rank, self.size, loopback), self.check)
        heartbeats = []
        for follower in [self.rank] if self.rank else range(1, self.size):
            pair = open_gloo(store, f"heartbeat {follower}", min(self.rank, 1), 2, loopback)
            on_break = partial(self._on_break, 0 if self.rank else follower)
            heartbeats.append(Heartbeat(pair, self.nodes[follower] != self.nodes[0], on_break))
        return channel, heartbeats

    def _on_break(self, peer: int, silent: bool) -> None:
        if self._is_ending or self._is_shut_down:
            return
        if not silent:
            self.fail(self._describe_death(peer))
            return
        cause = f"rank {peer} has not answered for {SILENCE.seconds} s"
        if peer == 0:  # the store is on its node, and would not answer either
            self._end(cause)
        else:
            self.fail(cause)

    def _end(self, cause: str) -> None:
        self._is_ending = True
        for heartbeat in self._heartbeats:
            heartbeat.cut()
        super().fail(cause)
        self._has_failed.set()
