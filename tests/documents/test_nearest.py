"""The search by tiles finds what a full sort finds, and the plan keeps each task's memory bounded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkhf.engine import nearest
from sparkhf.spark.udf.vector_search import MAX_INDEX_GROUP_BYTES, QUERY_GROUP_BYTES, count_groups


@given(
    seed=st.integers(0, 99),
    query_count=st.integers(1, 20),
    row_count=st.integers(1, 200),
    k=st.integers(1, 12),
    floor=st.sampled_from([-np.inf, 0, 5]),
    block_count=st.integers(1, 4),
)
def test_matches_are_those_of_a_full_sort(seed, query_count, row_count, k, floor, block_count):
    rng = np.random.default_rng(seed)
    # Small whole numbers give exact products, and many ties.
    queries, vectors = (rng.integers(-3, 4, (count, 5)).astype(np.float32) for count in (query_count, row_count))
    vectors[rng.integers(row_count)] = np.nan
    ids = np.arange(row_count).repeat(2).view(nearest.ID_TYPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nearest, "TILE_QUERIES", 8)
        patch.setattr(nearest, "TILE_ROWS", 32)
        search = nearest.NearestRows(queries, k, floor)
        for rows in np.array_split(np.arange(row_count), block_count):
            search.add(vectors[rows], ids[rows])
    query_numbers, found_ids, scores = search.matches()
    found_rows = found_ids.view(np.int64)[::2]
    all_scores = queries @ vectors.T
    assert scores.tolist() == all_scores[query_numbers, found_rows].tolist()
    for number, row_scores in enumerate(all_scores):
        expected = sorted(row_scores[row_scores > floor])[-k:]
        assert sorted(scores[query_numbers == number]) == expected
        assert len(set(found_rows[query_numbers == number])) == len(expected)


@given(st.integers(0, 10**9), st.integers(0, 10**9), st.sampled_from([32, 384, 4096]), st.integers(1, 1001))
def test_no_task_gets_more_than_its_bounds(query_count, index_count, dimensions, k):
    query_groups, index_groups = count_groups(query_count, index_count, dimensions, k, slots=64)
    assert query_count / query_groups * (dimensions * 4 + k * 20) <= QUERY_GROUP_BYTES
    assert index_count / index_groups * dimensions * 4 <= MAX_INDEX_GROUP_BYTES
    assert index_count < 1_000_000 or query_groups * index_groups >= 64
