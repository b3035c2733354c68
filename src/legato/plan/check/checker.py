"""The checker's entry. docs/checker.md says what it proves, and what it cannot catch."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from legato.plan.check.capacity import check_capacity
from legato.plan.check.deadlock import schedule
from legato.plan.check.effects import Effects
from legato.plan.check.mail import match_mail
from legato.plan.check.order import OrderProof
from legato.plan.check.regimes import Regimes
from legato.plan.check.table import decode_queues
from legato.plan.check.work import check_work
from legato.plan.program import Program


@dataclass(frozen=True)
class CheckReport:
    tasks: int
    waits: int
    posts: int
    regimes: int  # the classes of position that the proof covers
    seconds: float


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The proof's many small tuples would set off collections, each of which walks all of torch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def check(program: Program) -> CheckReport:
    """Proves `program` safe at every position and step, or raises UnsafeProgramError, a KernelError."""
    started = time.perf_counter()
    queues = decode_queues(program)
    check_capacity(program, queues)
    if program.width > 1 or program.spec.experts:  # only their capacity is proved
        return CheckReport(sum(map(len, queues)), 0, 0, 0, time.perf_counter() - started)
    check_work(program, queues)

    regimes = Regimes((placed.task.window for queue in queues for placed in queue), program.splits)
    actions = list(map(Effects(program, regimes).of, queues))
    values = match_mail(actions, regimes, program.mail_words, program.tags_per_step)
    OrderProof(actions, values, regimes).run(schedule(actions, values))
    return CheckReport(
        tasks=sum(map(len, queues)),
        waits=sum(len(value.waits) for value in values.values()),
        posts=sum(len(value.posts) for value in values.values()),
        regimes=len(regimes.positions),
        seconds=time.perf_counter() - started,
    )
