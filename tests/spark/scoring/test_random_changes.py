"""Whatever happens to a job's input and output, a run leaves the output equal to that of a run from scratch."""

import random

import pytest

from sparkhf import score_table
from tests.helpers.spark.table_changes import CHANGES, TableChanges
from tests.helpers.spark.tables import assert_in_step, read, reviews, save_with_column_mapping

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


def check_rounds(spark, model, folder, kind, chance, rounds):
    """Makes each round's list of changes, and then runs the job and checks its output."""
    keyed, feed = KINDS[kind]
    source = save_with_column_mapping(reviews(spark), folder / "in", feed)
    job = {"model": model, "input": source, "output": folder / "out", "key": ["id"] if keyed else []}
    changes = TableChanges(spark, source, job["output"], chance, keyed, feed)
    score_table(**job)
    for names in rounds:
        print("Changes:", names)
        for name in names:
            getattr(changes, name)()
        known = texts_with_results(spark, job["output"])
        ran = score_table(**job)
        assert_in_step(spark, model, read(spark, source), job["output"])
        assert ran.scored <= len(texts_with_results(spark, job["output"]) - known - {None})
    score_table(**{**job, "output": folder / "from scratch"})
    assert contents(spark, job["output"]) == contents(spark, folder / "from scratch")


@pytest.mark.parametrize("kind", KINDS)
def test_output_equals_a_run_from_scratch(spark, tiny, tmp_path, kind):
    """The four kinds of job share out all the kinds of change."""
    shuffled = random.Random(0).sample(CHANGES, len(CHANGES))
    names = shuffled[list(KINDS).index(kind) :: len(KINDS)]
    check_rounds(spark, tiny.make(), tmp_path, kind, random.Random(kind), [names[:2], names[2:]])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_output_equals_a_run_from_scratch_through_many_changes(spark, tiny, tmp_path, kind, seed):
    chance = random.Random(f"{kind} {seed}")
    rounds = [chance.choices(CHANGES, k=chance.randint(1, 3)) for _ in range(12)]
    check_rounds(spark, tiny.make(), tmp_path, kind, chance, rounds)
