"""Matches waits with posts: they agree on a value's place, and the posts tile exactly what is awaited."""

from dataclasses import dataclass, field
from typing import NamedTuple

from legato.plan.check.cases import Cases
from legato.plan.check.effects import Access, Action, Place, Span, Spans
from legato.plan.check.table import Placed, UnsafeProgramError


class Party(NamedTuple):
    """One wait for a value, or one post of it."""

    spans: Spans
    placed: Placed
    turn: int  # the index of its action among its worker's


@dataclass(eq=False)
class Value:
    """Something that crosses SMs or ranks once a step, and everyone on a rank who touches it."""

    name: str
    place: Place
    witness: Placed  # the task that gave the place
    posts: list[Party] = field(default_factory=list)
    waits: list[Party] = field(default_factory=list)
    optional_waits: list[Party] = field(default_factory=list)  # each is part of one of the waits

    def __str__(self) -> str:
        return f"`{self.name}`"


Values = dict[str, Value]


def match_mail(actions: list[list[Action]], cases: Cases) -> Values:
    values = _collect(actions)
    # Most layers divide a value in the same way as an earlier one. Effects makes each set of spans once.
    matched = set()
    for value in values.values():
        posted = tuple(sorted(id(post.spans) for post in value.posts))
        pattern = posted, _all_spans(value.waits), _all_spans(value.optional_waits)
        if pattern not in matched:
            _match_elements(value, cases)
            matched.add(pattern)
    return values


def _all_spans(waits: list[Party]) -> frozenset[Span]:
    return frozenset().union(*{id(wait.spans): wait.spans for wait in waits}.values())


def _collect(actions: list[list[Action]]) -> Values:
    values: Values = {}

    def value_of(access: Access, placed: Placed) -> Value:
        if (value := values.get(access.value)) is None:
            value = values[access.value] = Value(access.value, access.place, placed)
        elif access.place != value.place:
            raise UnsafeProgramError(
                f"{placed} has {value} at {access.place}, but {value.witness} has it at {value.place}"
            )
        return value

    for queue in actions:
        for turn, action in enumerate(queue):
            placed = action.placed
            for wait in action.waits:
                value_of(wait, placed).waits.append(Party(wait.spans, placed, turn))
                if wait.optional:
                    values[wait.value].optional_waits.append(Party(wait.optional, placed, turn))
            for post in action.posts:
                value_of(post, placed).posts.append(Party(post.spans, placed, turn))
    return values


def _match_elements(value: Value, cases: Cases) -> None:
    waits = {span: wait.placed for wait in value.waits for span in wait.spans}
    optional = {span: wait.placed for wait in value.optional_waits for span in wait.spans}
    posts = [(span, post.placed) for post in value.posts for span in post.spans]
    # A cell is a run of elements inside which no span starts or stops.
    cuts = sorted({cut for span in (*waits, *optional, *(span for span, _ in posts)) for cut in span[:2]})
    cell_at = {cut: cell for cell, cut in enumerate(cuts)}
    posted, awaited = [0] * len(cuts), [0] * len(cuts)  # cases

    def where(cell: int, among: int) -> str:
        return f"element {cuts[cell]} of {value} {cases.describe(among)}"

    def writer(cell: int, among: int) -> Placed:
        return next(
            who for (start, stop, guard), who in posts if start <= cuts[cell] < stop and guard & among
        )

    for (start, stop, guard), placed in posts:
        for cell in range(cell_at[start], cell_at[stop]):
            if twice := posted[cell] & guard:
                raise UnsafeProgramError(f"{writer(cell, twice)} and {placed} both post {where(cell, twice)}")
            posted[cell] |= guard
    for (start, stop, guard), placed in (optional | waits).items():
        for cell in range(cell_at[start], cell_at[stop]):
            if missing := guard & ~posted[cell]:
                raise UnsafeProgramError(f"{placed} waits for {where(cell, missing)}, which nobody posts")
    # Only a reader can show that a post has landed, and so cannot land on top of a later one. An optional
    # wait shows nothing, since it may never happen.
    for start, stop, guard in waits:
        for cell in range(cell_at[start], cell_at[stop]):
            awaited[cell] |= guard
    for cell in range(len(cuts)):
        if unread := posted[cell] & ~awaited[cell]:
            raise UnsafeProgramError(
                f"nobody waits for {where(cell, unread)}, which {writer(cell, unread)} posts"
            )
