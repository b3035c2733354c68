"""The followers that rank 0 starts by itself."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch._C._distributed_c10d import FileStore, Store

from legato.distributed.gloo import FOREVER
from legato.distributed.process_group import SHUTDOWN_WAIT, ProcessGroup
from legato.errors import DeviceError

_log = logging.getLogger("legato")

_SHOWN_LINES = 40  # of each follower's output, after a failure
_REAPING_SECONDS = 1  # a process closes its sockets a moment before its status can be read


def threads_for_each(devices: Sequence[torch.device]) -> int | None:
    """Ranks that each took every core would spin on one another's. OMP_NUM_THREADS is each rank's count."""
    if devices[0].type != "cpu" or "OMP_NUM_THREADS" in os.environ:
        return None
    return max(1, torch.get_num_threads() // len(devices))


def open_file_store(folder: Path) -> Store:
    store = FileStore(str(folder / "store"))
    store.set_timeout(FOREVER)
    return store


class Children(ProcessGroup):
    """The processes of one model. All meet in a private folder, which also takes the followers' output."""

    def __init__(self, size: int) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="legato-ranks-"))
        self.followers: dict[int, subprocess.Popen[bytes]] = {}
        super().__init__(0, [0] * size, partial(open_file_store, self._folder))

    @classmethod
    def start(cls, size: int, program: str) -> Self:
        """`program` is the module that each follower runs, with the arguments FOLDER RANK SIZE PARENT."""
        processes = cls(size)
        try:
            for rank in range(1, size):
                processes._start_follower(rank, program)
            processes.connect()
        except BaseException:
            processes.fail("rank 0 gave up on the start")
            processes.release()
            raise
        return processes

    def release(self) -> None:
        self.shut_down()
        for process in self.followers.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0 if self.failure else SHUTDOWN_WAIT.total_seconds())
            process.kill()
        for rank, process in self.followers.items():
            process.wait()
            if self.failure and (lines := self._output_of(rank)[-_SHOWN_LINES:]):
                _log.warning("\n  ".join([f"the last output of rank {rank} was:", *lines]))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start_follower(self, rank: int, program: str) -> None:
        arguments = map(str, (self._folder, rank, self.size, os.getpid()))
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # so it imports what this process did
        with self._log_of(rank).open("wb") as log:
            self.followers[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", program, *arguments],
                env=os.environ | {"PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # the terminal's Ctrl-C is for rank 0 to handle
            )

    def _check_absent(self) -> None:
        for rank, process in self.followers.items():
            if process.poll() is not None:
                raise DeviceError(self._describe_death(rank))

    def _describe_death(self, rank: int) -> str:
        try:
            status = self.followers[rank].wait(_REAPING_SECONDS)
        except subprocess.TimeoutExpired:
            return f"rank {rank} died"
        how = f"of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        if status == -signal.SIGKILL:
            return f"rank {rank} died {how}: someone killed it, or the system ran out of memory"
        return "; its last output was: ".join([f"rank {rank} died {how}", *self._output_of(rank)[-1:]])

    def _output_of(self, rank: int) -> list[str]:
        try:
            return self._log_of(rank).read_text(errors="replace").strip().splitlines()
        except OSError:
            return []

    def _log_of(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.log"
