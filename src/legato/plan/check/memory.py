"""Mailboxes and counters are in bounds and disjoint, and no stale word can pass for a fresh one."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from legato.plan.check.mail import Value, Values
from legato.plan.check.table import Placed, UnsafeProgramError

_ALIGNMENT = 4  # words: mail moves in 16-byte vectors


class Region(NamedTuple):
    """Words of mail."""

    start: int
    words: int
    holds: str
    witness: Placed


def check_mailboxes(values: Values, width: int, tags_per_step: int) -> list[Region]:
    """Returns the words of each mailbox, for all the rows of its largest tenant."""
    tenants: dict[int, list[Value]] = defaultdict(list)
    for value in values.values():
        tenants[value.place.mailbox].append(value)
    regions = []
    for mailbox, sharers in tenants.items():
        if mailbox % _ALIGNMENT:
            raise UnsafeProgramError(f"{sharers[0].witness} has {sharers[0]} misaligned at word {mailbox}")
        _check_tags(sharers, tags_per_step)
        largest = max(sharers, key=lambda value: value.place.pitch)
        words = width * largest.place.pitch * largest.place.encoding.element_bytes // 4
        regions.append(Region(mailbox, words, str(largest), largest.witness))
    return regions


def check_regions(regions: list[Region], mail_words: int) -> None:
    for start, words, holds, witness in regions:
        if not 0 <= start <= mail_words - words:
            raise UnsafeProgramError(f"{witness} has {holds} outside the {mail_words} words of mail")
    for first, second in pairwise(sorted(regions)):
        if first.start + first.words > second.start:
            raise UnsafeProgramError(
                f"{first.witness} and {second.witness} have {first.holds} and {second.holds} "
                f"both at word {second.start}"
            )


def _check_tags(sharers: list[Value], tags_per_step: int) -> None:
    """Whatever else a mailbox has held, in this step or an earlier one, cannot pass for a value."""
    by_tag: dict[int, Value] = {}
    for value in sharers:
        _, tag, _, encoding = value.place
        if encoding is not sharers[0].place.encoding:
            raise UnsafeProgramError(
                f"{_both(sharers[0], value)} in one mailbox, so data could pass for a tag"
            )
        if not encoding.tagged:
            continue
        # Tag 0 is that of zeroed memory, and the tags past the last are the next step's.
        if not 1 <= tag <= tags_per_step:
            raise UnsafeProgramError(f"{value.witness} uses tag {tag}, and a step has 1 to {tags_per_step}")
        if (twin := by_tag.setdefault(tag, value)) is not value:
            raise UnsafeProgramError(f"{_both(twin, value)} in one mailbox with one tag")


def _both(first: Value, second: Value) -> str:
    return f"{first.witness} and {second.witness} have {first} and {second}"
