"""Drafts from a sequence's own text: the twin of the kernel's n-gram search."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from legato.backends.protocol import Lookup


def find_drafts(token_ids: Sequence[int], lookup: Lookup) -> list[int]:
    """`lookup.drafts` tokens, or none if nothing matches."""
    return Matcher(token_ids, lookup).drafts()


class Matcher:
    """Follows a growing text, at the cost of one vectorised comparison with it for each new token."""

    def __init__(self, token_ids: Sequence[int], lookup: Lookup) -> None:
        self.length = len(token_ids)
        self._lookup = lookup
        self._text = np.empty(2 * self.length + 1, dtype=np.int32)
        self._text[: self.length] = token_ids
        # For each place, how many of the tokens just before it equal the text's last ones.
        self._matched = np.zeros_like(self._text)
        self._places = np.empty(0, dtype=np.intp)  # where that is not 0
        self._source: int | None = None  # the place of the first draft
        for last in range(max(0, self.length - lookup.longest), self.length):
            self._match(last)

    @property
    def first_draft(self) -> int | None:
        return None if self._source is None else self._text.item(self._source)

    def drafts(self) -> list[int]:
        if self._source is None:
            return []
        following = self._text[self._source : self.length][: self._lookup.drafts]
        return list(islice(cycle(following.tolist()), self._lookup.drafts))

    def append(self, token: int) -> None:
        if self.length == len(self._text):
            self._text, self._matched = (np.pad(each, (0, len(each))) for each in (self._text, self._matched))
        self._text[self.length] = token
        self._match(self.length)
        self.length += 1

    def _match(self, last: int) -> None:
        """Extend the matches that go on with the token at `last`, and drop the others."""
        (ends,) = (self._text[:last] == self._text[last]).nonzero()
        lengths = np.minimum(self._matched[ends] + 1, self._lookup.longest)
        self._matched[self._places] = 0
        self._places, self._source = ends + 1, None
        if len(ends):
            self._matched[self._places] = lengths
            latest_longest = -1 - int(lengths[::-1].argmax())
            if lengths[latest_longest] >= self._lookup.shortest:
                self._source = self._places.item(latest_longest)
