"""Catalog tables that are not Delta's."""

from tests.helpers.platforms.processes import installed, run_tests


def test_iceberg_and_parquet_tables_as_input(tmp_path):
    run_tests("on_other_tables.py", tmp_path / "tests", SPARK_DIST_CLASSPATH=f"{installed('jars/iceberg')}/*")
