"""Tells what the driver and each executor have, what is wrong with that, and the cure."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.settings.base import parse_settings
from sparkhf.settings.doctor import DoctorSettings
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.executors import on_executors
from sparkhf.spark.cluster.node_report import NEEDED, describe_node
from sparkhf.spark.cluster.resources import task_slots
from sparkhf.spark.cluster.session import require_delta, spark_session

# The driver pickles objects of these for the executors, or checks settings with them.
MUST_AGREE = ("torch", "transformers", "pydantic", "horovod")


@dataclass(frozen=True)
class DoctorSummary:
    spark: str
    connect: bool
    slots: int
    delta: bool
    driver: dict[str, Any]
    executors: list[dict[str, Any]]
    problems: list[str]


def doctor(**settings: Any) -> DoctorSummary:
    parse_settings(DoctorSettings, settings)
    spark = spark_session()
    driver = describe_node()
    problems = []
    try:
        require_delta(spark)
    except UsageError as error:
        problems.append(str(error))
    has_delta = not problems
    slots = task_slots(spark)
    executors = []
    try:
        # A task for each slot, each of which takes seconds, reaches every node.
        executors = list(
            {node["host"]: node for node in on_executors(spark, lambda _: describe_node(), slots)}.values()
        )
    except Exception as error:  # noqa: BLE001 - whatever keeps Python from running there is the finding
        cause = next((line for line in reversed(str(error).splitlines()) if "Error" in line or "Exception" in line), "")
        problems.append(
            f"The executors cannot run Python tasks: {cause.strip()[:300]} Set PYSPARK_PYTHON to a Python "
            f"{_minor(driver['python'])} that exists on all of them."
        )
    nodes = {f"The driver ({socket.gethostname()})": driver, **{f"Executor {one['host']}": one for one in executors}}
    for name, node in nodes.items():
        logger.info(f"{name}: {_described(node)}")
        problems += [f"{name} {problem}" for problem in problems_of(node, driver)]
    how = " through Spark Connect, so no training" if is_remote(spark) else ""
    logger.info(f"Spark {spark.version}{how}; {slots} task slot(s); {'with' if has_delta else 'without'} Delta.")
    logger.info("\n".join(f"Problem: {problem}" for problem in problems) or "No problems were found.")
    return DoctorSummary(spark.version, is_remote(spark), slots, has_delta, driver, executors, problems)


def _described(node: dict[str, Any]) -> str:
    versions = {"horovod": "absent", "deepspeed": "absent", **node["versions"]}
    listed = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    return f"{node['cores']} cores, {', '.join(node['gpus']) or 'no GPU'}; Python {node['python']}, {listed}."


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def problems_of(node: dict[str, Any], driver: dict[str, Any]) -> Iterator[str]:
    own = node["versions"]
    theirs = driver["versions"]

    def pinned(names: list[str]) -> str:
        pins = (f"{name}=={theirs[name].partition('+')[0]}" if name in theirs else name for name in names)
        return f"pip install {' '.join(pins)}"

    if lacking := [name for name in NEEDED if name not in own]:
        yield f"lacks {', '.join(lacking)}. There, run: {pinned(lacking)}"
    for name in MUST_AGREE:
        if name in own and name in theirs and _minor(own[name]) != _minor(theirs[name]):
            yield f"has {name} {own[name]}, and the driver {theirs[name]}. There, run: {pinned([name])}"
    if "horovod" in theirs and "horovod" not in own:
        yield 'lacks Horovod, which the driver has. Install the wheel of scripts/build-horovod.sh, or use "torch".'
    cures = {"torch": "Install it again.", "horovod": "Build it for this torch with scripts/build-horovod.sh."}
    for name, cause in node["broken"].items():
        yield f"cannot load {name} ({cause}). {cures[name]}"
    if node["cards"] and not node["gpus"]:
        yield "has a GPU that torch cannot use. Install a CUDA build of torch that suits the driver in nvidia-smi."
    if "deepspeed" in own:
        tools = {"ninja": "pip install ninja", "g++": "apt-get install g++"}
        tools |= {"nvcc": "install the CUDA toolkit of torch's CUDA version"} if node["gpus"] else {}
        for tool, cure in tools.items():
            if tool not in node["tools"]:
                yield f"has no {tool}, with which DeepSpeed builds its kernels. There: {cure}"
