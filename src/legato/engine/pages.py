"""Hands out the pages of the KV pool."""

from legato.plan.abi import PAGE_POSITIONS


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


class PageAllocator:
    """Moves pages between the pool and page tables, so that each page is always in exactly one place."""

    def __init__(self, pool_pages: int) -> None:
        self._free = list(reversed(range(pool_pages)))  # a stack, with page 0 on top

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, table: list[int], length: int) -> None:
        """Lengthen `table` to `length` pages, or as far as the pool allows."""
        split = max(0, self.free - max(0, length - len(table)))
        table += self._free[split:][::-1]
        del self._free[split:]

    def shrink(self, table: list[int], length: int) -> None:
        """Take back all but the first `length` pages of `table`."""
        self._free += table[length:][::-1]
        del table[length:]
