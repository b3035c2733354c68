"""Shows that no mailbox is overwritten before its last reader is done, within a step or across steps.

A clock has a row for each regime and a column for each worker. An entry of n says that all warps of
that worker have finished the waits of its first n actions. Clocks travel with posts, and barriers
advance them. A worker's own clock is what every one of its warps knows.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from legato.plan.check.effects import Access, Action, Sync
from legato.plan.check.mail import Range, Value, Values
from legato.plan.check.regimes import Regimes
from legato.plan.check.table import UnsafeProgramError

Clock = NDArray[np.unsignedinteger]  # never changed once it is shared


@dataclass
class _InFlight:
    """A value from its first post to its last wait."""

    waits_left: int
    earlier: list[Value]  # the tenants of its mailbox before it
    vacated: Clock  # the least clock that has seen the end of all their waits
    # By worker and turn: what all of a post's span proves, and what any word of it does.
    proofs: dict[tuple[int, int], tuple[Clock, Clock]] = field(default_factory=dict)
    received: dict[Range, Clock] = field(default_factory=dict)


class OrderProof:
    def __init__(self, actions: list[list[Action]], values: Values, regimes: Regimes) -> None:
        self._actions, self._values, self._regimes = actions, values, regimes
        dtype = np.min_scalar_type(max(map(len, actions)))
        self._zero: Clock = np.zeros((len(regimes.positions), len(actions)), dtype)
        self._clocks = [self._zero] * len(actions)
        self._rows, self._mask = cache(self._find_rows), cache(self._build_mask)
        self._in_flight: dict[Value, _InFlight] = {}
        self._tenants: dict[int, tuple[list[Value], Clock]] = {}  # so far, and when they will have left

    def run(self, order: list[tuple[int, int]]) -> None:
        for worker, turn in order:
            self._act(worker, turn)
        self._check_next_steps()

    def _act(self, worker: int, turn: int) -> None:
        action, known = self._actions[worker][turn], self._clocks[worker]
        heard = self._receive(action.wait, known) if action.wait else known.copy()
        if action.sync is Sync.BARRIER:
            known = finished = self._advance(heard, worker, turn, action.regimes)
        elif action.sync is Sync.EACH_WARP:
            known, finished = heard, self._advance(heard.copy(), worker, turn, action.regimes)
        else:  # each warp has heard from different writers, so none can speak for the rest
            finished = known
        self._clocks[worker] = known

        for post in action.posts:
            value = self._values[post[:2]]
            flight = self._in_flight.get(value) or self._move_in(value)
            if flight.earlier and np.count_nonzero(known < self._only(flight.vacated, action.regimes)):
                wait = self._unfinished(flight.earlier, known, action.regimes)
                raise UnsafeProgramError(f"{action.placed} may overwrite {wait}")
            flight.proofs[worker, turn] = finished, known

    def _receive(self, wait: Access, known: Clock) -> Clock:
        """A new clock, which has also seen what the awaited posts prove."""
        value = self._values[wait[:2]]
        flight = self._in_flight[value]
        known = known.copy()
        for start, stop, regimes in wait.spans:
            if (heard := flight.received.get((start, stop))) is None:
                heard = flight.received[start, stop] = self._join_sources(value, (start, stop))
            np.maximum(known, self._only(heard, regimes), out=known)
        flight.waits_left -= 1
        if not flight.waits_left:
            del self._in_flight[value]
        return known

    def _join_sources(self, value: Value, words: Range) -> Clock:
        proofs, joined = self._in_flight[value].proofs, None
        for index, regimes, whole in value.sources[words]:
            post = value.posts[index]
            by_whole, by_part = proofs[post.placed.worker, post.turn]
            proof = self._only(by_whole if whole else by_part, regimes)
            joined = proof if joined is None else np.maximum(joined, proof)
        return self._zero if joined is None else joined

    def _move_in(self, value: Value) -> _InFlight:
        earlier, vacated = self._tenants.get(value.mailbox, ([], self._zero))
        flight = self._in_flight[value] = _InFlight(len(value.waits), earlier, vacated)
        vacated = vacated.copy()
        for _, placed, turn in value.waits:
            self._advance(vacated, placed.worker, turn, self._actions[placed.worker][turn].regimes)
        self._tenants[value.mailbox] = [*earlier, value], vacated
        return flight

    def _check_next_steps(self) -> None:
        """A step must end as a barrier across the machine. Then the next may be in any regime."""
        common = np.minimum.reduce(self._clocks)
        for tenants, vacated in self._tenants.values():
            if tenants[0].kind.sets > 1:
                # The other set serves the next step, and any one barrier of that step ends this one's waits.
                vacated = np.minimum(vacated, 1)
            if np.count_nonzero(common < vacated):
                worker = next(w for w, clock in enumerate(self._clocks) if np.count_nonzero(clock < vacated))
                wait = self._unfinished(tenants, self._clocks[worker], self._regimes.always)
                raise UnsafeProgramError(f"SM {worker} may go on to a step that overwrites {wait}")

    def _unfinished(self, tenants: list[Value], known: Clock, among: int) -> str:
        """Describes a wait for one of `tenants` that `known` does not show to be over."""
        for value in tenants:
            for _, placed, turn in value.waits:
                behind = np.flatnonzero(known[:, placed.worker] <= turn).tolist()
                waiting = among & self._actions[placed.worker][turn].regimes
                if racing := waiting & sum(1 << regime for regime in behind):
                    return f"{value} while {placed} waits for it, at position {self._regimes.example(racing)}"
        raise AssertionError("the clock has seen the end of every wait")

    def _advance(self, clock: Clock, worker: int, turn: int, regimes: int) -> Clock:
        """In place."""
        clock[:, worker][self._rows(regimes)] = turn + 1
        return clock

    def _only(self, clock: Clock, regimes: int) -> Clock:
        """`clock`, knowing nothing outside `regimes`."""
        return clock if regimes == self._regimes.always else clock & self._mask(regimes)

    def _find_rows(self, regimes: int) -> slice | NDArray[np.intp]:
        if regimes == self._regimes.always:
            return slice(None)
        return np.flatnonzero([regimes >> row & 1 for row in range(len(self._zero))])

    def _build_mask(self, regimes: int) -> Clock:
        mask = self._zero.copy()
        mask[self._rows(regimes)] = np.iinfo(mask.dtype).max
        return mask
