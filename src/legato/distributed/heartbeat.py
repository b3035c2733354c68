"""A connection between rank 0 and one follower, whose only use is to break when either ends."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from legato.distributed.gloo import FOREVER

SILENCE = timedelta(seconds=7)

_BEAT_SECONDS = 0.5
_BEAT, _NEVER_SENT = range(2)  # tags


class Heartbeat:
    """The system closes a dead process's sockets, so on one node no clock is needed, and none can err.

    A node that vanishes closes nothing. So between nodes there is a `pulse`, and silence counts as death.
    """

    def __init__(self, pair: Any, pulse: bool, on_break: Callable[[bool], None]) -> None:
        """`pair` is a gloo group of two. `on_break` runs on the heartbeat's thread, with True for silence."""
        self._pair, self._peer = pair, 1 - pair.rank()
        self._pulse, self._on_break = pulse, on_break
        self._sent, self._received = torch.zeros(2, 1)
        self._thread = threading.Thread(target=self._listen, name="legato-heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def cut(self) -> None:
        """Both ends see it break. Gloo has no call for that, but it closes its sockets on any timeout."""
        with suppress(RuntimeError):
            self._pair.recv([self._received], self._peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def join(self, seconds: float) -> None:
        """A thread that wakes in gloo while the interpreter exits would abort the process."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _listen(self) -> None:
        asked = time.monotonic()
        with suppress(RuntimeError):
            while True:
                answer = self._pair.recv([self._received], self._peer, _BEAT)
                beat = self._pair.send([self._sent], self._peer, _BEAT) if self._pulse else None
                answer.wait(SILENCE if beat else FOREVER)  # first, as a send may miss that the socket broke
                if beat:
                    beat.wait(SILENCE)
                time.sleep(_BEAT_SECONDS)
                asked = time.monotonic()
        self._on_break(self._pulse and time.monotonic() - asked >= SILENCE.total_seconds())
