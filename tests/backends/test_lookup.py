from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from legato.backends.protocol import Lookup
from legato.backends.sampling.lookup import Matcher, find_drafts


def by_the_definition(text, lookup):
    for n in range(lookup.longest, lookup.shortest - 1, -1):
        for place in range(len(text) - 1, n - 1, -1):
            if text[place - n : place] == text[-n:]:
                continued = list(text)
                for at in range(place, place + lookup.drafts):
                    continued.append(continued[at])
                return continued[len(text) :]
    return []


def test_the_longest_match_wins_then_the_latest_and_a_loop_goes_on():
    assert find_drafts([1, 2, 3, 9, 2, 4, 1, 2], Lookup(2, 1, 4)) == [3, 9]
    assert find_drafts([1, 2, 3, 9, 2, 4, 1, 2], Lookup(2, 1, 1)) == [4, 1]
    assert find_drafts([1, 2, 3, 9, 2, 4, 1, 2], Lookup(2, 3, 4)) == []
    assert find_drafts([7, 5, 6, 5], Lookup(5, 1, 4)) == [6, 5, 6, 5, 6]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), *(st.integers(1, 6) for _ in range(3)))
def test_a_fresh_search_and_a_growing_one_follow_the_definition(text, drafts, one, other):
    lookup = Lookup(drafts, *sorted((one, other)))
    matcher, pending = Matcher(text[:1], lookup), []
    for length, token in enumerate(text[1:], 2):
        matcher.append(token)
        assert find_drafts(text[:length], lookup) == by_the_definition(text[:length], lookup)
        endless = by_the_definition(text[:length], replace(lookup, drafts=len(text)))
        pending = pending[1:] if pending[:1] == [token] else endless
        assert matcher.guess == next(iter(pending), None)
