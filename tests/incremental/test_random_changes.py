"""Whatever happens to a job's input and output, a run leaves the output equal to that of a run from scratch."""

import random

import pytest

from sparkhf import score_table
from sparkhf.spark.jobs.infer import run
from tests.helpers.spark.table_changes import CHANGES, CHANGES_OF_MAPPED_COLUMNS, TableChanges
from tests.helpers.spark.tables import (
    assert_counts_match,
    assert_in_step,
    read,
    reviews,
    save,
    save_with_column_mapping,
)

KINDS = {"plain": (False, False), "feed": (False, True), "key": (True, False), "key and feed": (True, True)}


def contents(spark, table):
    """Returns what is compared between two outputs.

    A score's last digits depend on its batch, so predictions are held against the plain model instead.
    """
    rows = read(spark, table)
    columns = sorted(set(rows.columns) - {"prediction"})
    return sorted(rows.dtypes), sorted(map(repr, rows.select(columns).collect()))


def texts_with_results(spark, output):
    return {row.text for row in read(spark, output).select("text").collect()} if output.exists() else set()


def check_rounds(spark, model, folder, kind, chance, rounds, mapped=True):
    """Makes each round's list of changes, and then runs the job and checks its output. Returns how each run read.

    Only an input without column mapping can be read from its log, and only one with it can lose or rename a column.
    """
    keyed, feed = KINDS[kind]
    source = (save_with_column_mapping if mapped else save)(reviews(spark), folder / "in", feed)
    job = {"model": model, "input": source, "output": folder / "out", "key": ["id"] if keyed else []}
    changes = TableChanges(spark, source, job["output"], chance, keyed, feed, mapped)
    score_table(**job)
    reads = []
    for names in rounds:
        print("Changes:", names)
        for name in names:
            getattr(changes, name)()
        known = texts_with_results(spark, job["output"])
        ran = score_table(**job)
        assert_in_step(spark, model, read(spark, source), job["output"])
        assert_counts_match(spark, ran)
        reads.append(ran.read)
        assert ran.scored <= len(texts_with_results(spark, job["output"]) - known - {None})
    score_table(**{**job, "output": folder / "from scratch"})
    assert contents(spark, job["output"]) == contents(spark, folder / "from scratch")
    return reads


@pytest.mark.parametrize("kind", KINDS)
def test_output_equals_a_run_from_scratch(spark, tiny, tmp_path, kind):
    """The four kinds of job share out all the kinds of change."""
    shuffled = random.Random(0).sample(CHANGES, len(CHANGES))
    names = shuffled[list(KINDS).index(kind) :: len(KINDS)]
    check_rounds(spark, tiny.make(), tmp_path, kind, random.Random(kind), [names[:2], names[2:]])


def test_output_equals_a_run_from_scratch_after_shortcuts(spark, tiny, tmp_path):
    rounds = [["insert_rows", "optimize_input", "insert_rows", "optimize_output"], ["set_output_property"]]
    reads = check_rounds(spark, tiny.make(), tmp_path, "plain", random.Random(0), rounds, mapped=False)
    assert reads == ["log", "log"]


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_output_equals_a_run_from_scratch_through_many_appends(spark, tiny, tmp_path, monkeypatch, kind):
    """Half of these jobs plan their queries as they would on large tables."""
    if "feed" not in kind:
        monkeypatch.setattr(run, "MAX_SMALL_INPUT_BYTES", -1)
    chance = random.Random(kind)
    others = [name for name in CHANGES if name not in CHANGES_OF_MAPPED_COLUMNS]
    rounds = [["insert_rows", *chance.choices(others, k=chance.randint(0, 1))] for _ in range(10)]
    assert set(check_rounds(spark, tiny.make(), tmp_path, kind, chance, rounds, mapped=False)) != {"table"}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_output_equals_a_run_from_scratch_through_many_changes(spark, tiny, tmp_path, kind, seed):
    chance = random.Random(f"{kind} {seed}")
    rounds = [chance.choices(CHANGES, k=chance.randint(1, 3)) for _ in range(12)]
    check_rounds(spark, tiny.make(), tmp_path, kind, chance, rounds)
