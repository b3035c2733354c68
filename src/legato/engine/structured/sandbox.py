"""Runs a function in another process, where a client's schema can exhaust nothing but that process.

The processes are kept between calls, and end when their pipe closes. They do not import torch.
"""

import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from legato.engine.cancellation import check_wanted
from legato.errors import DeviceError

MAX_BYTES = 2**30

_MAX_PROCESSES = 8
_PATIENCE_SECONDS = 0.1  # abandoned work gets so long, since replacing its process would take longer
_T = TypeVar("_T")


class TooCostlyError(Exception):
    """Its message completes "it takes"."""


class _Pool:
    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(_MAX_PROCESSES)

    def run(self, seconds: float, function: Callable[..., _T], *arguments: object) -> _T:
        """`seconds` count the processor's time, so a busy machine refuses no more than an idle one."""
        call = pickle.dumps((seconds, function, arguments))
        with self._turn():
            process = self._take()
            assert process.stdin
            assert process.stdout
            try:
                process.stdin.write(call)
                process.stdin.flush()
                (answer := select.poll()).register(process.stdout, select.POLLIN)
                while not answer.poll(_PATIENCE_SECONDS * 1000):
                    check_wanted()
                result: _T | Exception = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                process.communicate()
                raise _explain(process.returncode, seconds) from None
            except BaseException:
                process.kill()
                process.communicate()
                raise
            self._idle.append(process)
        if isinstance(result, Exception):
            raise result
        return result

    @contextmanager
    def _turn(self) -> Iterator[None]:
        check_wanted()
        while not self._turns.acquire(timeout=_PATIENCE_SECONDS):
            check_wanted()
        try:
            yield
        finally:
            self._turns.release()

    def _take(self) -> "subprocess.Popen[bytes]":
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                process.communicate()
            return process
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # no client may write to the log
            start_new_session=True,  # the terminal's Ctrl-C is not for it
        )


def _explain(status: int, seconds: float) -> Exception:
    if status > 0:
        return DeviceError(f"schemas need a helper, but `{sys.executable} -m {__name__}` ended with {status}")
    if status == -signal.SIGPROF:
        return TooCostlyError(f"more than {seconds:.0f} s")
    return TooCostlyError(f"more than {MAX_BYTES >> 30} GiB of memory, or too deep a recursion")


def _serve() -> None:
    # Less stack than the caller's threads have, which is 2 MiB if there is no limit.
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = (2**21 if stack == resource.RLIM_INFINITY else stack) // 2
    for limit, most in (
        (resource.RLIMIT_STACK, stack),
        (resource.RLIMIT_AS, MAX_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    while True:
        try:
            seconds, function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even in native code
        try:
            result = function(*arguments)
        except (MemoryError, RecursionError):
            os.abort()
        except Exception as error:
            result = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(pickle.dumps(result))
        sys.stdout.buffer.flush()


_pool = _Pool()
run = _pool.run
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]  # the pipes are the parent's

if __name__ == "__main__":
    _serve()
