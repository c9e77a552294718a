"""Run by test_other_tables.py, in a JVM that has Iceberg beside Delta."""

import pytest

import sparkhf
from sparkhf import UsageError
from sparkhf.spark.cluster.session import DELTA_EXTENSION
from tests.helpers.spark.jvm import QUICK_SPARK
from tests.helpers.spark.tables import assert_in_step, reviews

ICEBERG_EXTENSION = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.master": "local[2]",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.sql.extensions": f"{DELTA_EXTENSION},{ICEBERG_EXTENSION}",
        "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.ice.type": "hadoop",
        "spark.sql.catalog.ice.warehouse": str(tmp_path_factory.mktemp("iceberg")),
    }
    session = sparkhf.spark_session({**QUICK_SPARK, **settings})
    yield session
    session.stop()


@pytest.mark.parametrize(("name", "provider"), [("ice.shop.reviews", "iceberg"), ("default.reviews", "parquet")])
def test_table_is_scored_once_prepared_and_never_overwritten(spark, tiny, tmp_path, name, provider):
    reviews(spark).writeTo(name).using(provider).partitionedBy("stars").create()
    job = {"model": tiny.make(), "input": name, "output": tmp_path / "out", "key": "id"}
    assert [sparkhf.score_table(**job).scored for _ in range(2)] == [20, 0]
    spark.sql(f"INSERT INTO {name} VALUES (99, 'the dull plot', 1)")
    assert sparkhf.score_table(**job).scored == 1
    assert_in_step(spark, tiny.make(), spark.table(name), job["output"])
    assert sum(sparkhf.prepare(name, output=tmp_path / "labelled", label="stars").rows.values()) == 31
    with pytest.raises(UsageError, match="exists and is not a Delta table"):
        sparkhf.score_table(tiny.make(), input=reviews(spark), output=name, overwrite=True)
    assert spark.table(name).count() == 31
    with pytest.raises(UsageError, match="The catalog has no table"):
        sparkhf.prepare(f"{name}s", output=tmp_path / "unused")
