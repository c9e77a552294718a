"""A standalone master with two workers, which share no folder with each other or with the driver."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyspark

from tests.helpers.platforms.object_store import s3_environment, s3a_settings
from tests.helpers.platforms.processes import free_port, running
from tests.helpers.spark.commands import BIN, python_without_sparkhf, users_environment
from tests.helpers.spark.jvm import QUICK_JVM, QUICK_SPARK

# Spark wants the same secret on the master, the workers and the driver.
SECURITY = {
    "spark.authenticate": "true",
    "spark.authenticate.secret": "made-up-cluster-secret",
    "spark.network.crypto.enabled": "true",
    "spark.io.encryption.enabled": "true",
}
# All nodes are on one machine. So that a path of another node fails as on a cluster, the workers' Python refuses it.
HIDE_OTHER_NODES = """
import os, sys

def hide_other_nodes(event, arguments, root={root!r}, own=os.environ.get("HOME", "") + "/"):
    if event in ("open", "os.listdir", "os.scandir", "os.mkdir") and isinstance(arguments[0], (str, os.PathLike)):
        path = os.path.join(arguments[0], "")
        if path.startswith(root) and not path.startswith(own):
            raise FileNotFoundError(2, "This path is another node's", path)

sys.addaudithook(hide_other_nodes)
"""


@dataclass
class Cluster:
    """A running cluster.

    Attributes:
        nodes: The folder that holds each node's own folder.
        workers: The processes of Spark's two worker daemons.
        python: The workers' Python, which has sparkhf's dependencies and not sparkhf.
        settings: The Spark settings with which a driver joins the cluster and reaches the S3 server.
    """

    nodes: Path
    workers: list
    python: Path
    settings: dict

    def driver_environment(self):
        """Returns the variables for a driver. Its script finds the settings in CLUSTER_SETTINGS, as JSON."""
        variables = {"CLUSTER_SETTINGS": json.dumps(self.settings), "CLUSTER_PYTHON": str(self.python)}
        return {**node_environment(self.nodes / "driver"), **variables}


def node_environment(home):
    """Returns the variables that put all that a node writes under its own home."""
    folders = {name: home / name.lower() for name in ("TMPDIR", "SPARK_LOCAL_DIRS", "SPARKHF_CACHE_DIR", "HF_HOME")}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    variables = {"HOME": home, **folders, "HF_MODULES_CACHE": home / "modules", "HF_HUB_OFFLINE": 1}
    variables |= {"SPARK_LOCAL_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ""}
    return {**{name: str(value) for name, value in variables.items()}, **s3_environment()}


@contextmanager
def standalone_cluster(folder, s3_endpoint, is_secured=False, wrap_worker=list):
    """Yields a cluster whose workers have one core each. `wrap_worker` may change the command that starts one."""
    nodes = folder / "nodes"
    python = python_without_sparkhf(folder / "python")
    (packages,) = (folder / "python").glob("lib/*/site-packages")
    (packages / "hide_other_nodes.py").write_text(HIDE_OTHER_NODES.format(root=f"{nodes}/"))
    (packages / "hide_other_nodes.pth").write_text("import hide_other_nodes")
    security = SECURITY if is_secured else {}
    daemon_settings = {**security, "spark.master.rest.enabled": "false", "spark.deploy.maxExecutorRetries": -1}
    daemon_options = " ".join([QUICK_JVM, *(f"-D{name}={value}" for name, value in daemon_settings.items())])

    def start(name, arguments, port):
        command = [BIN / "spark-class", *arguments, "--host", "127.0.0.1", "--port", port, "--webui-port", 0]
        environment = users_environment(**node_environment(nodes / name), SPARK_DAEMON_JAVA_OPTS=daemon_options)
        environment["SPARK_HOME"] = str(Path(pyspark.__file__).parent)
        command = command if name == "master" else wrap_worker(command)
        return daemons.enter_context(running(command, nodes / name, environment, port))

    with ExitStack() as daemons:
        master_port = free_port()
        start("master", ["org.apache.spark.deploy.master.Master"], master_port)
        url = f"spark://127.0.0.1:{master_port}"
        worker = ["org.apache.spark.deploy.worker.Worker", "--cores", 1, "--memory", "2g"]
        workers = [
            start(name, [*worker, "--work-dir", nodes / name / "work", url], free_port())
            for name in ("worker-1", "worker-2")
        ]
        settings = {**QUICK_SPARK, **security, **s3a_settings(s3_endpoint), "spark.master": url}
        settings |= {"spark.cores.max": "2", "spark.scheduler.minRegisteredResourcesRatio": "1"}
        yield Cluster(nodes, workers, python, settings)
