from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.text.batching import (
    for_lanes,
    padded_batches,
    shared_prefix,
    tree_batches,
    tree_blocks,
)

sequence_lists = st.lists(
    st.lists(st.integers(1, 3), min_size=1, max_size=9), min_size=1, max_size=20
)
budgets = st.integers(1, 40)


@given(sequence_lists, budgets, st.sampled_from([padded_batches, tree_batches]), st.integers(1, 4))
def test_each_sequence_comes_back_once_within_the_budget(sequences, budget, arrange, lanes):
    found = []
    for batch in for_lanes(partial(arrange, dict(enumerate(sequences))), budget, lanes):
        assert batch.tokens.size <= max(budget, max(map(len, sequences)))
        found += [(n, batch.tokens.ravel()[picks].tolist()) for n, picks in batch.picks.items()]
    assert sorted(found) == list(enumerate(sequences))


@given(sequence_lists, budgets, st.integers(0, 9))
def test_each_row_pays_for_its_copy_of_the_prefix(sequences, budget, row_cost):
    for batch in padded_batches(dict(enumerate(sequences)), budget, row_cost):
        rows, length = batch.tokens.shape
        assert rows == 1 or rows * (length + row_cost) <= budget
        assert np.count_nonzero(batch.tokens >= 0) == sum(map(len, batch.picks.values()))


@given(sequence_lists, budgets, st.integers(1, 9))
def test_a_tree_token_sees_exactly_what_precedes_it(sequences, budget, block):
    for batch in tree_batches(dict(enumerate(sequences)), budget):
        sees = [seen[row] for seen, rows in tree_blocks(batch.ends, block) for row in rows]
        for picks in batch.picks.values():
            for depth, place in enumerate(picks):
                assert batch.depths[place] == depth
                assert sees[place].tolist() == picks[: depth + 1].tolist()


@given(sequence_lists)
def test_a_tree_computes_each_prefix_once(sequences):
    [batch] = tree_batches(dict(enumerate(sequences)), 1000)
    prefixes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    assert batch.tokens.size == len(prefixes)


@given(sequence_lists)
def test_the_shared_prefix_is_the_longest_that_leaves_a_token(sequences):
    prefix = shared_prefix(sequences)
    assert all(ids[: len(prefix)] == prefix and len(ids) > len(prefix) for ids in sequences)
    following = {ids[len(prefix)] for ids in sequences}
    assert len(following) > 1 or min(map(len, sequences)) == len(prefix) + 1
