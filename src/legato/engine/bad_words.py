"""Runs of tokens that a reply may not complete, and tokens that may not begin it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


class Words:
    """A trie of the words' beginnings, read backwards, so a look-up costs only as much as matches."""

    def __init__(self, words: Iterable[Sequence[int]] = ()) -> None:
        self._endings: set[int] = set()
        self._earlier: defaultdict[int, Words] = defaultdict(Words)
        for *beginning, last in words:
            node = self
            for token in reversed(beginning):
                node = node._earlier[token]
            node._endings.add(last)

    def __bool__(self) -> bool:
        return bool(self._endings or self._earlier)

    def endings(self, newest_first: Iterable[int]) -> set[int]:
        """The tokens that would complete a word after this text."""
        node, found = self, set(self._endings)
        for token in newest_first:
            if token not in node._earlier:
                break
            node = node._earlier[token]
            found |= node._endings
        return found


@dataclass(frozen=True)
class BadWords:
    """Those that depend on the text so far. A word of one token is a logit bias, which needs no mask."""

    prompt: Sequence[int]
    first: frozenset[int]  # tokens that may not begin the reply
    in_reply: Words  # the request's, as in vLLM
    in_text: Words  # the model's, which as in transformers may begin in the prompt
    no_repeat: int  # no run of so many tokens comes twice, the prompt included; 0 is off
    forced: int | None  # the only token that may begin the reply

    def __bool__(self) -> bool:
        return bool(self.first or self.forced is not None or self.throughout)

    @property
    def throughout(self) -> bool:
        """Whether they concern more than the reply's first token."""
        return bool(self.in_reply or self.in_text or self.no_repeat)

    def after(self, reply: Sequence[int]) -> frozenset[int]:
        """The tokens that may not follow `reply`."""
        in_text = self.in_text.endings(chain(reversed(reply), reversed(self.prompt)))
        in_text.update(self._repeats(reply) if self.no_repeat else ())
        return frozenset(in_text.union(self.in_reply.endings(reversed(reply)), () if reply else self.first))

    def _repeats(self, reply: Sequence[int]) -> list[int]:
        """The tokens that have followed the text's last `no_repeat - 1` before."""
        text = np.concatenate([self.prompt, np.array(reply, np.uint32)])
        places = np.arange(min(self.no_repeat - 1, len(text)), len(text))
        for back in range(1, self.no_repeat):
            if not len(places):
                break
            places = places[text[places - back] == text[-back]]
        return list(text[places].tolist())
