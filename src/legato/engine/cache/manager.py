"""The scheduler's one view of all that sequences keep between tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from legato.backends.protocol import Backend, Row
from legato.config import EngineConfig
from legato.engine.cache.full_kv import FullKvPool
from legato.engine.cache.pages import PagePool
from legato.engine.cache.pool import StatePool, Table
from legato.engine.cache.recurrent import RecurrentPool
from legato.engine.cache.snapshots import snapshot_positions
from legato.engine.cache.window_kv import WindowKvPool, longest_window
from legato.errors import CheckpointError
from legato.executor.pools import PoolSizes
from legato.model.graph import KvState, RecurrentState

# By the type of a node's state. A pool is made from all states of its kind, the pages of KV, and the config.
POOLS: dict[type, Callable[[list[Any], int, EngineConfig], StatePool[Any]]] = {KvState: FullKvPool}


class Allocation:
    """One sequence's table in each pool."""

    def __init__(self, tables: dict[StatePool[Any], Table]) -> None:
        self.tables = tables
        self.cached_tokens = min(table.computed for table in tables.values())  # restored at admission
        self._row_fields = {
            name: own for pool, table in tables.items() for name, own in pool.row_fields(table).items()
        }

    def row(self, position: int) -> Row:
        return Row(position, **self._row_fields)

    def for_draft(self) -> "Allocation":
        """A draft model catches up from any position, so even its layers with a window keep full pages."""
        return Allocation({pool: own for pool, own in self.tables.items() if type(pool) is not WindowKvPool})


class CacheManager:
    """It has a pool for each kind of state in the model, and grants only what all of them can."""

    def __init__(self, states: Iterable[object], pages: int | PoolSizes, config: EngineConfig) -> None:
        sizes = PoolSizes.of(pages)
        by_kind = defaultdict[type, list[Any]](list)
        for state in states:
            if isinstance(state, RecurrentState) and sizes.slots:
                continue  # all of them, and any of a draft model, share the slots below
            if type(state) not in POOLS:
                raise CheckpointError(f"the cache has no pool for state of the kind {type(state).__name__}")
            by_kind[type(state)].append(state)
        self.pools = {kind: POOLS[kind](own, sizes.pages, config) for kind, own in by_kind.items()}
        if sizes.window_pages:  # it follows the full pool, whose prefixes it uses
            window = longest_window(by_kind[KvState])
            self.pools[WindowKvPool] = WindowKvPool(window, sizes.window_pages, self.kv)
        self.recurrent = None
        if sizes.slots:
            self.recurrent = RecurrentPool(sizes.slots, self.kv, config.enable_prefix_caching)
            self.pools[RecurrentState] = self.recurrent

    def attach(self, backend: Backend) -> None:
        """The model's backend, or a draft model's, before its first call."""
        if self.recurrent and backend.graph.recurrent_states:
            self.recurrent.attach(backend)

    @property
    def kv(self) -> FullKvPool:
        """Statistics count its pages, and a draft model shares them."""
        return cast(FullKvPool, self.pools[KvState])

    @property
    def window_pages(self) -> PagePool:
        """For statistics. It is empty unless layers with a window have a pool of their own."""
        pool = self.pools.get(WindowKvPool)
        return pool.pages if isinstance(pool, WindowKvPool) else PagePool(0)

    def match(self, token_ids: Sequence[int], salt: str) -> dict[StatePool[Any], Table]:
        """Each pool's table for the longest prefix that all of them can restore. It changes nothing."""
        tables = {pool: pool.match(token_ids, salt) for pool in self.pools.values()}
        # Prefill starts at one position for all. A pool that could start later may be unable to there.
        while len(hits := {table.computed for table in tables.values()}) > 1:
            tables = {pool: pool.match(token_ids[: min(hits)], salt) for pool in self.pools.values()}
        return tables

    def admit(
        self,
        length: int,
        reusable: Sequence[int],
        salt: str = "",
        running: int = 0,
        header: int | None = None,
    ) -> Allocation | None:
        """Start a sequence of `length` tokens from what is cached of `reusable`. None if it does not fit.

        `header` is where its generation prompt starts, if it is a chat.
        """
        tables = self.match(reusable, salt)
        parting = self.kv.match(reusable, salt).computed if len(tables) > 1 else 0
        snapshots = snapshot_positions(length, len(reusable), parting, header)
        if not all(pool.can_admit(table, length, running) for pool, table in tables.items()):
            return None
        for pool, table in tables.items():
            table.snapshots = snapshots
            pool.admit(table, length)
        return Allocation(tables)

    def reserve(self, batch: list[Allocation], tokens: int) -> int:
        """Make room for up to `tokens` more of each, and return how many that is. 0 if not even one fits."""
        for pool in self.pools.values():
            if not (tokens := pool.can_reserve([each.tables[pool] for each in batch], tokens)):
                return 0
        for allocation in batch:
            for pool, table in allocation.tables.items():
                pool.reserve(table, tokens)
        return tokens

    def commit(self, allocation: Allocation, token_ids: Sequence[int], computed: int) -> None:
        """After a chunk of prefill: the state of the first `computed` tokens is final, and may be cached."""
        for pool, table in allocation.tables.items():
            table.computed = computed
            pool.cache(table, token_ids)
            pool.trim(table)

    def advance(self, allocation: Allocation, computed: int) -> None:
        """The same after decoding, which rounds otherwise than prefill, so that nothing is cached."""
        for pool, table in allocation.tables.items():
            table.computed = computed
            pool.trim(table)

    def free(self, allocation: Allocation) -> None:
        for pool, table in allocation.tables.items():
            pool.free(table)

    def reset_prefix_cache(self) -> None:
        for pool in self.pools.values():
            pool.reset_prefix_cache()
