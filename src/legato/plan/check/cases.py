"""The finitely many ways in which a row of the batch can set attention's units to work.

A case is one row, in a query tile that one row leads, at one class of positions. Each element of a mailbox
belongs to one row, so what holds for each row alone holds for any of them together, at any positions. A set
of cases is an integer with a bit for each, so that one pass proves something of them all.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple, Self

from legato.plan.abi import MAX_DEPTH
from legato.plan.head_shapes import HeadShape, row_shift


class _Context(NamedTuple):
    """All that the control flow of ATTEND and MERGE takes from a position."""

    newest: int  # the split that holds the newest position
    active: int  # the splits at work: that one, and those before it in a circle


class Splitting(NamedTuple):
    """How a node divides a context: `splits` take a `span` of positions in turn."""

    window: int
    splits: int
    span: int
    lags: bool = False  # the position is that of a draft's block's end, and the window that of an earlier row

    @classmethod
    def of(cls, heads: HeadShape, window: int) -> Self:
        """`window` is a task's."""
        return cls(max(window, ~window), heads.splits, heads.span, ~window > 0)

    def at(self, position: int, lag: int = 0) -> _Context:
        oldest = max(0, position - lag * self.lags - self.window + 1) if self.window else 0
        newest_span = position // self.span
        return _Context(newest_span % self.splits, min(self.splits, newest_span - oldest // self.span + 1))


class Guards(NamedTuple):
    """For one splitting, the cases in which each thing happens."""

    merged: int  # several splits are at work
    active: list[int]  # for each split
    holds_newest: list[int]


class Cases:
    def __init__(self, splittings: Iterable[Splitting], width: int = 1, query_tile_rows: int = 1) -> None:
        self._splittings = splittings = sorted(set(splittings))
        self._lags = range(min(width, MAX_DEPTH) if any(each.lags for each in splittings) else 1)
        # Once the longest window is full and every split has started, the contexts go round in a circle.
        horizon = splittings[-1].window + 2 * math.lcm(*(each.splits * each.span for each in splittings))
        # A context changes only where its newest or its oldest position enters a span.
        changes = {
            position
            for (window, _, span, _), lag in product(splittings, self._lags)
            for start in (0, max(0, window - 1 + lag))
            for position in range(start, horizon + lag, span)
        }
        first_positions: dict[tuple[_Context, ...], int] = {}
        for position, lag in product(sorted(changes), self._lags):
            first_positions.setdefault(self._contexts(position, lag), position)
        self.positions = list(first_positions.values())  # the first of each class
        self._classes = {contexts: index for index, contexts in enumerate(first_positions)}
        # Each row, with each row that may lead its query tile.
        self._seats = [
            (row, row - back) for row in range(width) for back in range(min(query_tile_rows, row + 1))
        ]
        self._of_row, self._led_by = [0] * width, [0] * width
        for seat, (row, leader) in enumerate(self._seats):
            cases = ((1 << len(self.positions)) - 1) << seat * len(self.positions)
            self._of_row[row] |= cases
            self._led_by[leader] |= cases
        self.always = sum(self._of_row)
        self.guards = {splitting: self._guards(splitting) for splitting in splittings}

    def of_row(self, row: int) -> int:
        return self._of_row[row]

    def at(self, row: int, leaders: range, positions: Iterable[int]) -> int:
        """The cases in which the row is at one of `positions`, in the query tile of one of `leaders`."""
        classes = {self._classes[self._contexts(*place)] for place in product(positions, self._lags)}
        return sum(
            1 << seat * len(self.positions) + index
            for seat, (own, leader) in enumerate(self._seats)
            if own == row and leader in leaders
            for index in classes
        )

    def splits_of(self, slot: int, splits: int) -> dict[int, int]:
        """Each split that a slot attends, with the cases of the rows for which it does."""
        rows: dict[int, int] = defaultdict(int)
        for leader, cases in enumerate(self._led_by):
            rows[(slot - row_shift(leader, splits, len(self._led_by))) % splits] |= cases
        return rows

    def in_slot(self, slot: int, by_split: list[int]) -> int:
        """The cases in which something holds of the split that a slot attends."""
        return sum(by_split[split] & rows for split, rows in self.splits_of(slot, len(by_split)).items())

    def describe(self, cases: int) -> str:
        """The first row and position that fall in any of `cases`."""
        seat, index = divmod((cases & -cases).bit_length() - 1, len(self.positions))
        row, leader = self._seats[seat]
        query_tile = f" of row {leader}'s query tile" if leader != row else ""
        return f"in row {row}{query_tile} at position {self.positions[index]}"

    def _contexts(self, position: int, lag: int) -> tuple[_Context, ...]:
        return tuple(splitting.at(position, lag) for splitting in self._splittings)

    def _guards(self, splitting: Splitting) -> Guards:
        splits = splitting.splits
        merged, active, holds_newest = 0, [0] * splits, [0] * splits
        every_seat = self.always // self.of_row(0)  # the first bit of each
        for contexts, index in self._classes.items():
            context, case = contexts[self._splittings.index(splitting)], every_seat << index
            merged |= case if context.active > 1 else 0
            holds_newest[context.newest] |= case
            for back in range(context.active):
                active[(context.newest - back) % splits] |= case
        return Guards(merged, active, holds_newest)
