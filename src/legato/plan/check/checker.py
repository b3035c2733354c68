"""The checker's entry. docs/checker.md says what it proves, and what it cannot catch."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from legato.plan.check.capacity import check_capacity
from legato.plan.check.counters import check_counters
from legato.plan.check.deadlock import schedule
from legato.plan.check.effects import Effects
from legato.plan.check.kv import check_kv_is_visible
from legato.plan.check.mail import match_mail
from legato.plan.check.memory import check_mailboxes, check_regions
from legato.plan.check.order import OrderProof
from legato.plan.check.table import decode_queues
from legato.plan.check.work import check_work
from legato.plan.program import Program


@dataclass(frozen=True)
class CheckReport:
    tasks: int
    waits: int
    posts: int
    regimes: int  # the number of cases: ways to choose a row, its query tile and a class of positions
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
    """Proves `program` safe for all rows, positions, routings and speeds of its ranks.

    Raises UnsafeProgramError otherwise. The report counts what one rank does.
    """
    started = time.perf_counter()
    queues = decode_queues(program)
    check_capacity(program, queues)
    check_work(program, queues)

    effects = Effects(program, queues)
    actions = [[action for placed in queue for action in effects.of(placed)] for queue in queues]
    values = match_mail(actions, effects.cases)
    mailboxes = check_mailboxes(values, program.width, program.tags_per_step)
    check_regions(mailboxes + check_counters(queues, values), program.mail_words, program.inbox_words)
    order = schedule(actions, values)
    OrderProof(actions, values).run(order)
    if program.speculative:
        check_kv_is_visible(actions, order)
    return CheckReport(
        tasks=sum(map(len, queues)),
        waits=sum(len(value.waits) for value in values.values()),
        posts=sum(len(value.posts) for value in values.values()),
        regimes=effects.cases.always.bit_count(),
        seconds=time.perf_counter() - started,
    )
