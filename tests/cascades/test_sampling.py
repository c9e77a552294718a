"""Calibration rows are drawn uniformly and with replacement, whatever the order of the table."""

import pytest
from pyspark.sql import functions as sql
from scipy.stats import chisquare

from sparkhf import UsageError
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.distill.sampling import open_population
from sparkhf.tasks.base import Columns


def population_of(rows):
    return open_population(Input(rows, "tickets"), ["text"], Columns())


def test_text_is_drawn_as_often_as_it_occurs(spark):
    # "thanks" is half of the rows that have a text, and each of 2,000 others is there once.
    rows = spark.range(4100).selectExpr(
        "CASE WHEN id < 2000 THEN concat('t', id) WHEN id < 4000 THEN 'thanks' END text"
    )
    with population_of(rows) as population, population_of(rows.repartition(7)) as shuffled:
        draws = population.draw_with_replacement(4000, "1")
        assert draws == shuffled.draw_with_replacement(4000, "1") != population.draw_with_replacement(4000, "2")
        assert population.draw_with_replacement(500, "1") < draws
        with population.fetch(draws) as sample:
            by_text = {row.input0: row.draws for row in sample.collect()}
        training = population.draw_distinct(300, "training")
    assert sum(by_text.values()) == 4000 and by_text.pop("thanks") == pytest.approx(2000, abs=100)
    # The others' counts follow Poisson's distribution with a mean of 1, as they would not without replacement.
    counts = [2000 - len(by_text), *(list(by_text.values()).count(times) for times in (1, 2))]
    assert chisquare([*counts, 2000 - sum(counts)], [736, 736, 368, 160]).pvalue > 0.01
    assert set(training.values()) == {1} and len(training.keys() & draws.keys()) == pytest.approx(300 * 0.632, abs=25)


def test_grown_table_gives_mostly_the_same_sample(spark):
    samples = []
    for size in (5000, 5500):
        with population_of(spark.range(size).selectExpr("concat('t', id) text")) as population:
            samples.append(population.draw_distinct(200, "1").keys())
    assert 170 <= len(samples[0] & samples[1]) < 200


def test_table_without_inputs_or_with_changing_ones_is_refused(spark):
    with (
        pytest.raises(UsageError, match="all 3 are null"),
        population_of(spark.range(3).selectExpr("string(null) text")),
    ):
        pass
    changing = spark.range(9).select(sql.expr("reflect('java.util.UUID', 'randomUUID')").alias("text"))
    with population_of(changing) as population, pytest.raises(UsageError, match="other rows each time"):
        population.fetch(population.draw_distinct(5, "1")).__enter__()
