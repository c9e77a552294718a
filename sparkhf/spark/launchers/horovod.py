"""Ranks through horovod.spark.run, with Gloo."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.distributed.network import own_address
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.spark.cluster.session import stays_on_loopback
from sparkhf.spark.launchers.patches import patched, restoring_environment

_own = threading.local()


def launch(spark: SparkSession, assignment: Assignment) -> None:
    import horovod.spark
    from horovod.runner import gloo_run
    from horovod.spark import runner

    host = "127.0.0.1" if stays_on_loopback(spark) else ""
    make_mapper = runner._make_mapper

    def make_bound_mapper(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
        mapper = make_mapper(*arguments, **keywords)

        def bound(index: int, rows: Any) -> Iterator[Any]:
            with _servers_on(host), restoring_environment():
                yield from mapper(index, rows)

        return bound

    with (
        _servers_on(host),
        patched(runner, "_make_mapper", make_bound_mapper),
        # Horovod would take over SIGINT and SIGTERM for good, which also fails outside the main thread.
        patched(gloo_run, "register_shutdown_event", threading.Event),
    ):
        horovod.spark.run(
            _run_rank,
            args=(assignment,),
            num_proc=assignment.size,
            use_gloo=True,
            nics={own_address(host)[0]} if host else set(assignment.interfaces) or None,
            executable=spark.sparkContext.pythonExec,
            verbose=0,
        )


def _run_rank(assignment: Assignment) -> None:
    from horovod.spark.task import get_available_devices

    rank, local_rank, local_size = (int(os.environ[f"HOROVOD_{name}"]) for name in ("RANK", "LOCAL_RANK", "LOCAL_SIZE"))
    gpu = next(iter(get_available_devices()), None)
    supervise(assignment, RankInfo("horovod", rank, local_rank, gpu, local_size), os.environ)


@contextmanager
def _servers_on(host: str) -> Iterator[None]:
    """Horovod's servers listen on every interface whatever `nics` says, and it never stops the rendezvous server."""
    from horovod.runner.common.util import network
    from horovod.runner.http import http_server

    _own.servers = servers = list[Any]()

    def find_port(make_server: Callable[[tuple[str, int]], Any]) -> tuple[Any, int]:
        _own.servers.append(server := make_server((host, 0)))
        return server, server.server_address[1]

    try:
        with patched(network, "find_port", find_port), patched(http_server, "find_port", find_port):
            yield
    finally:
        for server in servers:
            if isinstance(server, http_server.RendezvousHTTPServer):
                server.shutdown()
                server.server_close()
