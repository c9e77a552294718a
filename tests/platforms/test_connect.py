"""A real Connect server: as it comes, and behind the limits of serverless Databricks and Unity Catalog."""

import sys

from tests.helpers.platforms.connect import connect_server, serverless_gateway
from tests.helpers.platforms.processes import run_tests
from tests.helpers.spark.commands import run, summary

# This stands in for Databricks Connect, whose licence allows its use only with Databricks. It finds the server itself.
DATABRICKS_CONNECT = """
from pyspark.sql import SparkSession

class DatabricksSession:
    builder = SparkSession.builder.remote("sc://127.0.0.1:{port}")
"""
SCORE_ONE_ROW = """
import json, sys, sparkhf
from sparkhf.spark.cluster.connect import is_remote
spark = sparkhf.spark_session()
ran = sparkhf.score_table(sys.argv[1], input=spark.sql("SELECT 'good' AS text"), output="scored")
print(json.dumps([is_remote(spark), ran.scored]))
"""


def test_udf_job_and_evaluate_on_spark_connect(tmp_path):
    with connect_server(tmp_path / "server") as port:
        run_tests("on_connect.py", tmp_path / "client", SPARK_REMOTE=f"sc://127.0.0.1:{port}")


def test_udf_and_jobs_without_settings_caching_or_storage_paths(tmp_path):
    with connect_server(tmp_path / "server") as server_port, serverless_gateway(server_port) as port:
        run_tests("on_serverless.py", tmp_path / "client", SPARK_REMOTE=f"sc://127.0.0.1:{port}")


def test_session_comes_from_databricks_connect_where_that_is_installed(tiny, tmp_path):
    with connect_server(tmp_path / "server") as port:
        (tmp_path / "databricks").mkdir()
        (tmp_path / "databricks/connect.py").write_text(DATABRICKS_CONNECT.format(port=port))
        assert summary(run([sys.executable, "-c", SCORE_ONE_ROW, tiny.make()], tmp_path)) == [True, 1]
