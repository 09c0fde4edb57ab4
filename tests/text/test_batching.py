from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.text.forward.batching import blocks, for_lanes, packs, padded_batches, shared_prefix

sequence_lists = st.lists(
    st.lists(st.integers(1, 3), min_size=1, max_size=9), min_size=1, max_size=20
)
budgets = st.integers(1, 40)
ARRANGEMENTS = [padded_batches, packs, partial(packs, causal=False)]


@given(sequence_lists, budgets, st.sampled_from(ARRANGEMENTS), st.integers(1, 4))
def test_each_sequence_comes_back_once_within_the_budget(sequences, budget, arrange, lanes):
    found = []
    for batch in for_lanes(partial(arrange, dict(enumerate(sequences))), budget, lanes):
        assert batch.tokens.size <= max(budget, max(map(len, sequences)))
        found += [(n, batch.tokens.ravel()[picks].tolist()) for n, picks in batch.paths.items()]
    assert sorted(found) == list(enumerate(sequences))


@given(sequence_lists, budgets)
def test_the_cost_of_whole_sequences_bounds_a_pack_too(sequences, budget):
    for pack in packs(dict(enumerate(sequences)), budget, cost=lambda length: length):
        assert len(pack.paths) == 1 or sum(map(len, pack.paths.values())) <= budget


@given(sequence_lists, budgets, st.integers(1, 9), st.integers(0, 3))
def test_a_row_sees_exactly_what_precedes_it(sequences, budget, block, known):
    whole = {number: [7] * known + ids for number, ids in enumerate(sequences)}
    for pack in packs(whole, budget, known=known):
        sees = [seen[row] for seen, rows in blocks(pack, block) for row in rows]
        for number, path in pack.paths.items():
            assert pack.tokens[path[known:] - known].tolist() == sequences[number]
            assert np.array_equal(pack.positions[path], np.arange(len(path)))
            for position in range(known, len(path)):
                assert np.array_equal(sees[path[position] - known], path[: position + 1])


@given(sequence_lists)
def test_a_pack_computes_each_prefix_once(sequences):
    [batch] = packs(dict(enumerate(sequences)), 1000)
    prefixes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    assert batch.tokens.size == len(prefixes)


@given(sequence_lists)
def test_the_shared_prefix_is_the_longest_that_leaves_a_token(sequences):
    prefix = shared_prefix(sequences)
    assert all(ids[: len(prefix)] == prefix and len(ids) > len(prefix) for ids in sequences)
    following = {ids[len(prefix)] for ids in sequences}
    assert len(following) > 1 or min(map(len, sequences)) == len(prefix) + 1


@given(sequence_lists, budgets, st.integers(1, 4))
def test_a_pack_grows_only_so_far(sequences, budget, growth):
    for pack in packs(dict(enumerate(sequences)), budget, growth=growth):
        assert len(pack.paths) == 1 or pack.tokens.size <= growth * budget
        for number, path in pack.paths.items():
            assert pack.tokens[path].tolist() == sequences[number]
