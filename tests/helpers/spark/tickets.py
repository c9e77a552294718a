"""A table of tickets for several predictions, and checks of each prediction's column against plain transformers."""

from functools import cache

from transformers import pipeline

from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.tables import read

NOT_UTF8 = "cast(unhex('FF') AS string)"


def tickets(spark, rows=12):
    """Returns tickets with 4 distinct subjects and 6 distinct bodies."""
    columns = [
        "id",
        "concat('plot ', id % 4) AS subject",
        "concat('the film ', id % 6) AS body",
        "int(id % 3) AS stars",
    ]
    return spark.range(rows).selectExpr(*columns)


def rows_by_id(spark, table):
    return {row.id: row for row in read(spark, table).collect()}


@cache
def _classifier(model):
    return pipeline("text-classification", str(model), device="cpu")


def assert_column_is_right(rows, name, model, text_of, may_be_null=False):
    """Asserts that each row has the plain model's answer for `text_of(row)`, or no result where that is None."""
    scored = [row for row in rows if row[f"{name}_key"] is not None]
    unscored = [row for row in rows if row[f"{name}_key"] is None]
    assert all(row[name] is None or set(row[name]) == {None} for row in unscored)
    assert may_be_null or [row.id for row in unscored if text_of(row) is not None] == []
    if scored:
        expected = plain_scores(_classifier(model), singles(map(text_of, scored)))
        assert_same_scores([row[name].asDict() for row in scored], expected)
