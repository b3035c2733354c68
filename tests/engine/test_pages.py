from hypothesis import given
from hypothesis import strategies as st

from legato.engine.pages import PageAllocator, pages_for
from legato.plan.abi import PAGE_POSITIONS


def test_pages_cover_their_positions():
    assert [pages_for(n) for n in (0, 1, PAGE_POSITIONS, PAGE_POSITIONS + 1)] == [0, 1, 1, 2]


@given(st.integers(1, 12), st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.integers(0, 14))))
def test_no_page_is_ever_shared_moved_or_lost(pool_pages, moves):
    allocator, tables = PageAllocator(pool_pages), [[], [], [], []]
    for grow, owner, length in moves:
        table, before, free = tables[owner], list(tables[owner]), allocator.free
        if grow:
            allocator.grow(table, length)
            assert table[: len(before)] == before
            assert len(table) == max(len(before), min(length, len(before) + free))
        else:
            allocator.shrink(table, length)
            assert table == before[:length]
        held = [page for table in tables for page in table]
        assert len(set(held)) == len(held) == pool_pages - allocator.free
    allocator.grow(tables[0], pool_pages)
    assert sorted(page for table in tables for page in table) == list(range(pool_pages))
