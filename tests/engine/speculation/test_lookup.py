"""Drafts from the text so far."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.engine.speculation.lookup import continuation


def plainly(tokens, count):
    for size in (8, 4, 2):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[:count]
    return []


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 1 << 8, 1 << 16, 1 << 24]), min_size=1, max_size=40), st.integers(1, 6))
def test_the_latest_of_the_longest_matches_is_continued_though_bytes_also_match_across_tokens(tokens, count):
    assert continuation(array("i", tokens), count) == plainly(tokens, count)
