"""Mailboxes and counters are in bounds and disjoint, and no stale word can pass for a fresh one."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from legato.plan.check.mail import Value, Values
from legato.plan.check.table import Placed, UnsafeProgramError

_ALIGNMENT = 4  # words: mail moves in 16-byte vectors


class Region(NamedTuple):
    """Words of mail, or of each sender's section of an inbox."""

    start: int
    words: int
    holds: str
    witness: Placed
    exchanged: bool = False


def check_mailboxes(values: Values, width: int, tags_per_step: int) -> list[Region]:
    """Returns the words of each mailbox, for all the rows of its largest tenant."""
    tenants: dict[tuple[bool, int], list[Value]] = defaultdict(list)
    for value in values.values():
        tenants[value.place.address].append(value)
    regions = []
    for (exchanged, mailbox), sharers in tenants.items():
        if mailbox % _ALIGNMENT:
            raise UnsafeProgramError(f"{sharers[0].witness} has {sharers[0]} misaligned at word {mailbox}")
        _check_tags(sharers, tags_per_step)
        largest = max(sharers, key=lambda value: value.place.pitch)
        words = width * largest.place.pitch * largest.place.encoding.element_bytes // 4
        regions.append(Region(mailbox, words, str(largest), largest.witness, exchanged))
    return regions


def check_regions(regions: list[Region], mail_words: int, inbox_words: int) -> None:
    if inbox_words % _ALIGNMENT:
        raise UnsafeProgramError(f"sections of {inbox_words} words misalign the second rank's in an inbox")
    _check_memory([region for region in regions if not region.exchanged], mail_words, "mail")
    _check_memory([region for region in regions if region.exchanged], inbox_words, "an inbox's section")


def _check_memory(regions: list[Region], size: int, memory: str) -> None:
    for start, words, holds, witness, _ in regions:
        if not 0 <= start <= size - words:
            raise UnsafeProgramError(f"{witness} has {holds} outside the {size} words of {memory}")
    for first, second in pairwise(sorted(regions)):
        if first.start + first.words > second.start:
            raise UnsafeProgramError(
                f"{first.witness} and {second.witness} have {first.holds} and {second.holds} "
                f"both at word {second.start} of {memory}"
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
