"""The block in which a model thinks before it answers."""

from dataclasses import dataclass
from enum import Enum, auto

OPENER, CLOSER = "<think>", "</think>"
BREAK = b"\n\n"  # the most whitespace that models write after either


@dataclass(frozen=True)
class Thinking:
    """While a reply thinks, its stop strings and its grammar wait."""

    opener: str = OPENER
    closer: str = CLOSER
    begun: bool = False  # by the prompt; otherwise the reply may open the block at its start
    budget: int | None = None  # the tokens of thinking after which the closer is forced
    shown: bool = True  # whether the block is part of the reply's text


class Phase(Enum):
    UNDECIDED = auto()  # the reply may still open the block
    THINKING = auto()
    CLOSED = auto()  # only whitespace has followed the closer
    ANSWER = auto()


class Block:
    """Follows one reply up to its answer. It reads bytes, so any tokens may spell the opener and closer."""

    def __init__(self, thinking: Thinking, grammar_follows: bool) -> None:
        self.opener, self.closer = thinking.opener.encode(), thinking.closer.encode()
        self.phase = Phase.THINKING if thinking.begun else Phase.UNDECIDED
        self.seen = b""  # the latest bytes of this phase: as many as it takes to tell where it ends
        self._tokens_left = thinking.budget
        self._grammar_follows = grammar_follows
        self._undecided = bytearray()

    @property
    def over(self) -> bool:
        return self.phase is Phase.ANSWER

    @property
    def spent(self) -> bool:
        return self._tokens_left is not None and self._tokens_left <= 0

    def read(self, data: bytes, last: bool) -> tuple[bytes, bytes]:
        """What a token adds to the block, and to the answer. While undecided, both wait."""
        unread = data
        if self.phase is Phase.UNDECIDED:
            self._undecided += data
            self.seen = (self.seen + data).lstrip()
            if self.seen.startswith(self.opener):
                self.phase, self.seen, unread = Phase.THINKING, b"", self.seen.removeprefix(self.opener)
            elif self.opener.startswith(self.seen) and not last:
                return b"", b""
            else:
                self.phase, unread = Phase.ANSWER, bytes(self._undecided)
            data = bytes(self._undecided)
        elif self._tokens_left:
            self._tokens_left -= 1
        if self.phase is Phase.THINKING:
            thought, closed, unread = (self.seen + unread).partition(self.closer)
            self.phase, self.seen = (
                (Phase.CLOSED, b"") if closed else (self.phase, thought[-len(self.closer) :])
            )
        if self.phase is Phase.CLOSED:
            if not self._grammar_follows:
                unread = unread.lstrip()
            elif BREAK.startswith(self.seen + unread):  # any other whitespace is for the grammar to allow
                self.seen, unread = self.seen + unread, b""
            if unread:
                self.phase = Phase.ANSWER
        return data.removesuffix(unread), unread

    def runs_into_answer(self, data: bytes) -> bool:
        """Whether a token of thinking would close the block, and go on with more than a break."""
        return not BREAK.startswith((self.seen + data).partition(self.closer)[2])
