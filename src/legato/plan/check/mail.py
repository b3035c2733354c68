"""Matches waits with posts: each awaited word is posted once, under a tag that nothing else has there."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from legato.plan.check.effects import Access, Action, Kind, Spans
from legato.plan.check.regimes import Regimes
from legato.plan.check.table import Placed, UnsafeProgramError

_ALIGNMENT = 4  # words: mail moves in 16-byte vectors

Range = tuple[int, int]  # of words


class Party(NamedTuple):
    """One wait for a value, or one post of it."""

    spans: Spans
    placed: Placed
    turn: int  # the index of its action among its worker's


class Source(NamedTuple):
    """A post that an awaited range overlaps."""

    post: int  # the index in Value.posts
    regimes: int
    whole: bool  # the range holds all of the post's span


@dataclass(eq=False)
class Value:
    """One layer's value of one kind, and everyone who touches it within a step."""

    kind: Kind
    layer: int
    mailbox: int
    tag: int
    witness: Placed  # the task that gave the two fields above
    posts: list[Party] = field(default_factory=list)
    waits: list[Party] = field(default_factory=list)
    sources: dict[Range, list[Source]] = field(default_factory=dict)  # for each awaited range

    def __str__(self) -> str:
        return f"`{self.kind.name}` of layer {self.layer}"

    @property
    def words(self) -> int:
        return self.kind.sets * max((stop for _, stop in self.sources), default=0)


Values = dict[tuple[Kind, int], Value]  # by kind and layer


def match_mail(actions: list[list[Action]], regimes: Regimes, mail_words: int, tags_per_step: int) -> Values:
    values = _collect(actions)
    # Most layers divide a value in the same way as an earlier one.
    known: dict[tuple[tuple[Spans, ...], frozenset[Spans]], dict[Range, list[Source]]] = {}
    for value in values.values():
        value.posts.sort()
        pattern = tuple(post.spans for post in value.posts), frozenset(wait.spans for wait in value.waits)
        if (sources := known.get(pattern)) is None:
            sources = known[pattern] = _match_words(value, regimes)
        value.sources = sources
    _check_mailboxes(values, mail_words, tags_per_step)
    return values


def _collect(actions: list[list[Action]]) -> Values:
    values: Values = {}

    def value_of(access: Access, placed: Placed) -> Value:
        kind, layer, mailbox, tag, _ = access
        if (value := values.get((kind, layer))) is None:
            value = values[kind, layer] = Value(kind, layer, mailbox, tag, placed)
        elif mailbox != value.mailbox or tag != value.tag:
            raise UnsafeProgramError(
                f"{placed} has {value} at word {mailbox} with tag {tag}, "
                f"but {value.witness} has it at word {value.mailbox} with tag {value.tag}"
            )
        return value

    for queue in actions:
        for turn, (placed, _, _, wait, posts) in enumerate(queue):
            if wait:
                value_of(wait, placed).waits.append(Party(wait.spans, placed, turn))
            for post in posts:
                value_of(post, placed).posts.append(Party(post.spans, placed, turn))
    return values


def _match_words(value: Value, regimes: Regimes) -> dict[Range, list[Source]]:
    """Shows that in each regime the posts tile exactly the words that are awaited."""
    waits = {span: wait.placed for wait in value.waits for span in wait.spans}
    posts = [(index, span) for index, post in enumerate(value.posts) for span in post.spans]
    # A cell is a run of words inside which no span starts or stops.
    cuts = sorted({word for span in (*waits, *(span for _, span in posts)) for word in span[:2]})
    cell_at = {word: cell for cell, word in enumerate(cuts)}
    posted, awaited = [0] * len(cuts), [0] * len(cuts)  # regimes
    writers: list[list[int]] = [[] for _ in cuts]  # indices in `posts`

    def where(cell: int, among: int) -> str:
        return f"word {cuts[cell]} of {value} at position {regimes.example(among)}"

    def writer(cell: int, among: int) -> Placed:
        return next(value.posts[posts[i][0]].placed for i in writers[cell] if posts[i][1].regimes & among)

    for number, (index, span) in enumerate(posts):
        for cell in range(cell_at[span.start], cell_at[span.stop]):
            if twice := posted[cell] & span.regimes:
                both = f"{writer(cell, twice)} and {value.posts[index].placed}"
                raise UnsafeProgramError(f"{both} both post {where(cell, twice)}")
            posted[cell] |= span.regimes
            writers[cell].append(number)

    sources: dict[Range, list[Source]] = {}
    for (start, stop, guard), placed in waits.items():
        cells = range(cell_at[start], cell_at[stop])
        for cell in cells:
            if missing := guard & ~posted[cell]:
                raise UnsafeProgramError(f"{placed} waits for {where(cell, missing)}, which nobody posts")
            awaited[cell] |= guard
        if (start, stop) not in sources:
            overlapping = (posts[number] for number in {i for cell in cells for i in writers[cell]})
            sources[start, stop] = [
                Source(index, span.regimes, start <= span.start and span.stop <= stop)
                for index, span in overlapping
            ]

    # Only a reader can show that a post has landed, and so cannot land on top of a later one.
    for cell in range(len(cuts)):
        if unread := posted[cell] & ~awaited[cell]:
            raise UnsafeProgramError(
                f"nobody waits for {where(cell, unread)}, which {writer(cell, unread)} posts"
            )
    return sources


def _check_mailboxes(values: Values, mail_words: int, tags_per_step: int) -> None:
    tenants: dict[int, list[Value]] = defaultdict(list)
    for value in values.values():
        tenants[value.mailbox].append(value)
    for mailbox, sharers in tenants.items():
        if mailbox % _ALIGNMENT:
            raise UnsafeProgramError(f"{sharers[0].witness} has {sharers[0]} misaligned at word {mailbox}")
        _check_tags(sharers, tags_per_step)

    largest = [max(tenants[mailbox], key=lambda value: value.words) for mailbox in sorted(tenants)]
    for value in largest:
        if not 0 <= value.mailbox <= mail_words - value.words:
            raise UnsafeProgramError(f"{value.witness} has {value} outside the {mail_words} words of mail")
    for value, following in pairwise(largest):
        if value.mailbox + value.words > following.mailbox:
            raise UnsafeProgramError(f"{_both(value, following)} in mailboxes that overlap")


def _check_tags(sharers: list[Value], tags_per_step: int) -> None:
    """Whatever else a mailbox has held, in this step or an earlier one, cannot pass for a value."""
    by_tag: dict[int, Value] = {}
    for value in sharers:
        # Tag 0 is that of zeroed memory, and the tags past the last are the next step's.
        if not 1 <= value.tag <= tags_per_step:
            raise UnsafeProgramError(
                f"{value.witness} uses tag {value.tag}, and a step has 1 to {tags_per_step}"
            )
        if value.kind.words != sharers[0].kind.words:
            raise UnsafeProgramError(
                f"{_both(sharers[0], value)} in one mailbox, so data could pass for a tag"
            )
        if (twin := by_tag.setdefault(value.tag, value)) is not value:
            raise UnsafeProgramError(f"{_both(twin, value)} in one mailbox with one tag")


def _both(first: Value, second: Value) -> str:
    return f"{first.witness} and {second.witness} have {first} and {second}"
