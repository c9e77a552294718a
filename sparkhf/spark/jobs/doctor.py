"""The doctor job, which reports what the driver and each executor have installed, what is wrong, and how to fix it."""

import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.settings.base import parse_settings
from sparkhf.settings.doctor import DoctorSettings
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.executors import run_on_executors
from sparkhf.spark.cluster.node_report import REQUIRED_PACKAGES, describe_node
from sparkhf.spark.cluster.resources import present_slots
from sparkhf.spark.cluster.session import require_delta, spark_session

# The driver pickles objects of these packages for the executors, or checks settings with them. So every node must have
# the same minor version of each.
PACKAGES_THAT_MUST_MATCH = ("torch", "transformers", "pydantic", "horovod")
BROKEN_PACKAGE_CURES = {
    "torch": "Install it again.",
    "horovod": "Build it for this torch with scripts/build-horovod.sh.",
}
MAX_CAUSE_CHARACTERS = 300


@dataclass(frozen=True)
class DoctorSummary:
    """The result of the command `sparkhf doctor`.

    Attributes:
        spark: The version of Spark.
        connect: Whether the session goes through Spark Connect, where sparkhf cannot train.
        slots: How many tasks the cluster can run at once.
        delta: Whether the session can use Delta tables.
        driver: The driver's report from `describe_node`: its host, Python, packages, cores, GPUs and build tools.
        executors: Such a report for each host that has an executor. It is empty if they cannot run Python tasks.
        problems: A message for each problem that was found, with its cure.
    """

    spark: str
    connect: bool
    slots: int
    delta: bool
    driver: dict[str, Any]
    executors: list[dict[str, Any]]
    problems: list[str]


def doctor(**settings: Any) -> DoctorSummary:
    """Inspects the session, the driver and the executors. Logs what it finds, and returns that too."""
    parse_settings(DoctorSettings, settings)
    spark = spark_session()
    driver = describe_node()
    problems = []
    has_delta = True
    try:
        require_delta(spark)
    except UsageError as error:
        has_delta = False
        problems.append(str(error))
    slots = present_slots(spark)
    executors = []
    try:
        executors = _describe_executors(spark, slots)
    except Exception as error:  # noqa: BLE001 - Whatever keeps Python from running there is the finding.
        problems.append(
            f"The executors cannot run Python tasks: {_root_cause(error)} Set PYSPARK_PYTHON to a Python "
            f"{_minor_version(driver['python'])} that exists on all of them."
        )

    nodes = {f"The driver ({socket.gethostname()})": driver}
    nodes |= {f"Executor {executor['host']}": executor for executor in executors}
    for name, node in nodes.items():
        logger.info(f"{name}: {_format_node(node)}")
        problems += [f"{name} {problem}" for problem in find_problems(node, driver)]
    uses_connect = is_remote(spark)
    connection = " through Spark Connect, so no training" if uses_connect else ""
    logger.info(f"Spark {spark.version}{connection}; {slots} task slot(s); {'with' if has_delta else 'without'} Delta.")
    logger.info("\n".join(f"Problem: {problem}" for problem in problems) or "No problems were found.")
    return DoctorSummary(
        spark=spark.version,
        connect=uses_connect,
        slots=slots,
        delta=has_delta,
        driver=driver,
        executors=executors,
        problems=problems,
    )


def _describe_executors(spark: SparkSession, slots: int) -> list[dict[str, Any]]:
    """Returns one report for each host that has an executor."""
    # Each task takes seconds, so a task for each slot reaches every node.
    reports = run_on_executors(spark, lambda _: describe_node(), slots)
    reports_by_host = {report["host"]: report for report in reports}
    return list(reports_by_host.values())


def _root_cause(error: Exception) -> str:
    """Returns the last line of a failed Spark job's trace that names an error, or "" if none does."""
    for line in reversed(str(error).splitlines()):
        if "Error" in line or "Exception" in line:
            return line.strip()[:MAX_CAUSE_CHARACTERS]
    return ""


def _format_node(node: dict[str, Any]) -> str:
    """Returns a sentence with a node's hardware and the versions of its packages."""
    versions = {"horovod": "absent", "deepspeed": "absent", **node["versions"]}
    packages = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    gpus = ", ".join(node["gpus"]) or "no GPU"
    return f"{node['cores']} cores, {gpus}; Python {node['python']}, {packages}."


def _minor_version(version: str) -> str:
    """Returns the first two parts of a version, such as "3.11" for "3.11.4"."""
    return ".".join(version.split(".")[:2])


def find_problems(node: dict[str, Any], driver: dict[str, Any]) -> Iterator[str]:
    """Yields each problem of a node with its cure, worded to follow the node's name.

    Both arguments are reports from `describe_node`.
    """
    yield from _package_problems(node["versions"], driver["versions"])
    for name, cause in node["broken"].items():
        yield f"cannot load {name} ({cause}). {BROKEN_PACKAGE_CURES[name]}"
    # The report's "cards" are the GPUs that nvidia-smi lists, and its "gpus" are those that torch sees.
    if node["cards"] and not node["gpus"]:
        yield "has a GPU that torch cannot use. Install a CUDA build of torch that suits the driver in nvidia-smi."
    if "deepspeed" in node["versions"]:
        yield from _build_tool_problems(node)


def _package_problems(versions: Mapping[str, str], driver_versions: Mapping[str, str]) -> Iterator[str]:
    """Yields the problems of a node that lacks packages, or has other versions of them than the driver."""
    if missing := [name for name in REQUIRED_PACKAGES if name not in versions]:
        yield f"lacks {', '.join(missing)}. There, run: {_install_command(missing, driver_versions)}"
    for name in PACKAGES_THAT_MUST_MATCH:
        is_on_both = name in versions and name in driver_versions
        if is_on_both and _minor_version(versions[name]) != _minor_version(driver_versions[name]):
            command = _install_command([name], driver_versions)
            yield f"has {name} {versions[name]}, and the driver {driver_versions[name]}. There, run: {command}"
    if "horovod" in driver_versions and "horovod" not in versions:
        yield 'lacks Horovod, which the driver has. Install the wheel of scripts/build-horovod.sh, or use "torch".'


def _install_command(packages: Sequence[str], driver_versions: Mapping[str, str]) -> str:
    """Returns the pip command that installs the packages, pinned to the driver's versions where it has them."""
    requirements = []
    for name in packages:
        if name in driver_versions:
            # A local suffix such as "+cpu" names a build that PyPI does not have.
            public_version = driver_versions[name].partition("+")[0]
            requirements.append(f"{name}=={public_version}")
        else:
            requirements.append(name)
    return f"pip install {' '.join(requirements)}"


def _build_tool_problems(node: dict[str, Any]) -> Iterator[str]:
    """Yields a problem for each tool that DeepSpeed needs to compile its kernels, and that the node lacks."""
    cure_by_tool = {"ninja": "pip install ninja", "g++": "apt-get install g++"}
    if node["gpus"]:
        cure_by_tool["nvcc"] = "install the CUDA toolkit of torch's CUDA version"
    for tool, cure in cure_by_tool.items():
        if tool not in node["tools"]:
            yield f"has no {tool}, with which DeepSpeed builds its kernels. There: {cure}"
