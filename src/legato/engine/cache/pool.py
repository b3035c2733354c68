"""What a kind of state must offer the cache manager."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar


@dataclass
class Table:
    """Where one sequence's state of one kind lies."""

    ids: list[int] = field(default_factory=list)  # of its pages or slots; changed in place, never replaced
    computed: int = 0  # the leading tokens that the state covers, as of the match or the last `trim`
    snapshots: frozenset[int] = field(default=frozenset(), kw_only=True)  # positions: see snapshots.py


T = TypeVar("T", bound=Table)


class StatePool(ABC, Generic[T]):
    """The bookkeeping for one kind of state. The backend holds the tensors.

    A pool has room for all that a context needs, so a sequence that runs alone is never refused. The manager
    asks every pool before it changes any, so `match`, `can_admit` and `can_reserve` must change nothing.
    """

    row_field: ClassVar[str]  # the field of `Row` that takes a table's ids to the backend

    def row_fields(self, table: T) -> dict[str, Any]:
        """Of an admitted table. They are taken once, so any list among them must change in place."""
        return {self.row_field: table.ids}

    @abstractmethod
    def match(self, token_ids: Sequence[int], salt: str) -> T:
        """A table with the longest prefix of `token_ids` that the prefix cache can restore, if any."""

    @abstractmethod
    def can_admit(self, table: T, length: int, running: int) -> bool:
        """Whether a sequence of `length` tokens can start from this match, beside `running` others."""

    @abstractmethod
    def admit(self, table: T, length: int) -> None:
        """Hold what was matched, and take what the sequence needs to start."""

    @abstractmethod
    def can_reserve(self, tables: list[T], tokens: int) -> int:
        """How many of `tokens` more each of these can compute in one call. With 0, someone is preempted."""

    @abstractmethod
    def reserve(self, table: T, tokens: int) -> None:
        """Make room for so many after those computed."""

    @abstractmethod
    def cache(self, table: T, token_ids: Sequence[int]) -> None:
        """Prefill has computed all of `table.computed`: keep what later requests can reuse.

        It is never called after decoding, whose state has other bits.
        """

    @abstractmethod
    def trim(self, table: T) -> None:
        """`table.computed` has moved on, by prefill or by decoding: give back what is not needed."""

    @abstractmethod
    def free(self, table: T) -> None: ...

    @abstractmethod
    def reset_prefix_cache(self) -> None:
        """It is called only while no table is held."""
