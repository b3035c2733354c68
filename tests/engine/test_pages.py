"""The page pool and its prefix cache."""

import pickle
import random
from collections import Counter

import pytest

from legato.engine.cache.pages import PagePool, pages_for
from legato.plan.abi import PAGE_POSITIONS


def text(*tokens):
    """A page of each token."""
    return [token for token in tokens for _ in range(PAGE_POSITIONS)]


def visit(pool, token_ids, salt=""):
    """Write a text and let it go. Returns how many of its pages were cached."""
    table = pool.open(len(token_ids), token_ids, salt=salt)
    hits = table.sealed
    pool.seal(table, token_ids, len(token_ids))
    pool.resize(table, 0)
    return hits


def test_pages_cover_their_positions():
    assert [pages_for(n) for n in (0, 1, PAGE_POSITIONS, PAGE_POSITIONS + 1)] == [0, 1, 1, 2]


def test_a_page_is_reused_only_after_the_same_tokens():
    pool = PagePool(16, caching=True)
    assert [visit(pool, text(*tokens)) for tokens in ((1, 2, 3), (1, 2, 4), (2, 2, 3), (1, 2, 3))] == [
        0,
        2,
        0,
        3,
    ]


def test_salts_share_no_page_and_leave_nothing_behind():
    pool = PagePool(4, caching=True)
    assert [visit(pool, text(1, 2), salt) for salt in ("a", "", "a", "")] == [0, 0, 2, 2]
    size = len(pickle.dumps(vars(pool) | {"_prefixes": None}))
    assert not any(visit(pool, text(1, 2), str(number) * 1000) for number in range(500))
    assert len(pickle.dumps(vars(pool) | {"_prefixes": None})) < 1.1 * size


def test_the_draft_model_keeps_no_kv_beyond_the_end_of_a_table():
    pool = PagePool(4, caching=True)
    table = pool.open(40)
    pool.draft_filled[table.pages[0]] = 40
    pool.resize(table, 33)
    assert pool.draft_filled[table.pages[0]] == 33


def test_prefixes_whose_hashes_collide_are_told_apart(monkeypatch):
    from legato.engine.cache import pages

    class Colliding(bytes):
        def __hash__(self):
            return 0

    key = pages._key
    monkeypatch.setattr(pages, "_key", lambda *arguments: Colliding(key(*arguments)))
    pool = PagePool(16, caching=True)
    assert [visit(pool, text(*tokens)) for tokens in ((1, 2), (3, 2), (1, 2))] == [0, 0, 2]


def test_the_least_recently_used_text_is_evicted_from_its_end():
    pool = PagePool(4, caching=True)
    for tokens in ((1, 2), (3, 4), (1, 2), (5,)):
        visit(pool, text(*tokens))
    assert [visit(pool, text(1, 2)), visit(pool, text(3, 4))] == [2, 1]


def test_nothing_is_reused_when_caching_is_off_or_after_a_clearing():
    off, cleared = PagePool(4, caching=False), PagePool(4, caching=True)
    for pool in (off, cleared):
        visit(pool, text(1, 2))
    cleared.clear_cache()
    assert [(visit(pool, text(1, 2)), pool.available) for pool in (off, cleared)] == [(0, 4), (0, 4)]


@pytest.mark.parametrize("seed", range(20))
def test_no_page_is_lost_or_overwritten_and_every_hit_is_right(seed):
    rng = random.Random(seed)
    pool, tables, contents = PagePool(rng.randint(4, 12), caching=True), [], {}
    for _ in range(200):
        if tables and rng.random() < 0.5:
            pool.resize(tables.pop(rng.randrange(len(tables)))[0], 0)
        else:
            tokens = rng.choices((1, 2), k=rng.randint(1, 4))
            reusable = text(*tokens)[: rng.randint(0, 5) * PAGE_POSITIONS]
            if table := pool.open(len(tokens) * PAGE_POSITIONS, reusable):
                for index in range(table.sealed, len(tokens)):
                    contents[table.pages[index]] = tokens[: index + 1]
                pool.seal(table, text(*tokens), rng.randint(0, len(tokens) * PAGE_POSITIONS))
                tables.append((table, tokens))
        for table, tokens in tables:
            assert [contents[page] for page in table.pages] == [tokens[: i + 1] for i in range(len(tokens))]
        held = Counter(page for table, _ in tables for page in table.pages)
        assert len(held) == pool.size - pool.available
        assert all(held[page] == 1 for table, _ in tables for page in table.pages[table.sealed :])
    for table, _ in tables:
        pool.resize(table, 0)
    assert sorted(pool.open(pool.size * PAGE_POSITIONS).pages) == list(range(pool.size))
