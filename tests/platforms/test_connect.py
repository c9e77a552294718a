"""A real Connect server with Delta and no plugins, whose Python has sparkhf's dependencies and not sparkhf."""

import socket
import subprocess
import sys
import time

import psutil

from sparkhf.spark.cluster.session import DELTA_SETTINGS
from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import python_without_sparkhf, run, users_environment


def test_udf_job_and_evaluate_on_spark_connect(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {**DELTA_SETTINGS, "spark.master": "local[2]", "spark.connect.grpc.binding.address": "127.0.0.1"}
    settings["spark.connect.grpc.binding.port"] = port
    command = ["spark-submit", "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    command += [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
    environment = users_environment(PYSPARK_PYTHON=str(python_without_sparkhf(tmp_path / "bare")), PYTHONPATH="")
    with (tmp_path / "log").open("w") as log:
        server = psutil.Popen(
            [*command, "spark-internal"], cwd=tmp_path, env=environment, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        while not any(one.laddr.port == port for one in server.net_connections()):
            assert server.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.2)
        client = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            f"--basetemp={tmp_path}/client",
            "tests/platforms/on_connect.py",
        ]
        assert "6 passed" in run(client, ROOT, SPARK_REMOTE=f"sc://127.0.0.1:{port}").stdout
    finally:
        server.terminate()
        server.wait(60)
