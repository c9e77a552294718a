"""What a Delta table's history says about its rows."""

import pytest

from sparkhf.spark.io.commits import Commit, lineage


def commit(version, operation="WRITE", restored_timestamp=None, **parameters):
    return Commit(version, 1000 * version, operation, parameters, None, None, restored_timestamp)


def restore(version, to):
    return Commit(version, 1000 * version, "RESTORE", {"version": str(to)}, None, None, None)


@pytest.mark.parametrize(
    ("history", "versions"),
    [
        ([commit(0), commit(1), commit(2), restore(3, to=1), commit(4)], [4, 1, 0]),
        ([commit(0), commit(1), restore(2, to=0), commit(3), restore(4, to=1)], [1, 0]),
        ([commit(0), commit(1), restore(2, to=0), commit(3), restore(4, to=2)], [0]),
        ([commit(0), commit(1), commit(2), commit(3, "RESTORE", restored_timestamp=1500)], [1, 0]),
    ],
)
def test_lineage_leaves_out_what_a_restore_undid(history, versions):
    assert [each.version for each in lineage(reversed(history))] == versions


@pytest.mark.parametrize(
    "operation",
    ["DROP COLUMNS", "RENAME COLUMN", "CHANGE COLUMN", "REPLACE COLUMNS", "RESTORE", "CLONE", "A FUTURE OPERATION"],
)
def test_feed_is_not_trusted_across_a_change_that_it_may_not_show(operation):
    assert not commit(1, operation).is_shown_in_feed
