"""The launcher "horovod", which starts the ranks through horovod.spark.run, with Gloo."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.distributed.network import find_local_address
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.spark.cluster.session import is_single_machine
from sparkhf.spark.launchers.patches import patched, restoring_environment

# Its attribute `servers` lists the servers that Horovod has started for this thread's launch. It is thread-local
# because launches that run at once share one patched `find_port`.
_thread_state = threading.local()


def launch(spark: SparkSession, assignment: Assignment) -> None:
    """Runs a supervisor for each rank under Horovod, and returns when all have ended."""
    import horovod.spark
    from horovod.runner import gloo_run
    from horovod.spark import runner

    # The empty host stands for every interface.
    bind_host = "127.0.0.1" if is_single_machine(spark) else ""
    make_original_mapper = runner._make_mapper

    def make_mapper(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
        """Wraps the function that Horovod runs in each Spark task, since that starts servers and sets variables."""
        original_mapper = make_original_mapper(*arguments, **keywords)

        def mapper(index: int, rows: Any) -> Iterator[Any]:
            with _binding_servers_to(bind_host), restoring_environment():
                # The task's child must import sparkhf, which may have come to this worker as a file of Spark's.
                os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
                yield from original_mapper(index, rows)

        return mapper

    with (
        _binding_servers_to(bind_host),
        patched(runner, "_make_mapper", make_mapper),
        # Horovod would take over SIGINT and SIGTERM for good, which also fails outside the main thread.
        patched(gloo_run, "register_shutdown_event", threading.Event),
    ):
        horovod.spark.run(
            _supervise_rank,
            args=(assignment,),
            num_proc=assignment.size,
            use_gloo=True,
            nics=_choose_interfaces(assignment, bind_host),
            executable=spark.sparkContext.pythonExec,
            verbose=0,
        )


def _choose_interfaces(assignment: Assignment, bind_host: str) -> set[str] | None:
    """Returns the network interfaces that Horovod must use, or None to leave the choice to Horovod."""
    if bind_host:
        interface, _ = find_local_address(bind_host)
        return {interface}
    return set(assignment.interfaces) or None


def _supervise_rank(assignment: Assignment) -> None:
    """Supervises the rank that Horovod has given to this process."""
    from horovod.spark.task import get_available_devices

    rank_info = RankInfo(
        launcher="horovod",
        rank=int(os.environ["HOROVOD_RANK"]),
        local_rank=int(os.environ["HOROVOD_LOCAL_RANK"]),
        local_size=int(os.environ["HOROVOD_LOCAL_SIZE"]),
        gpu=next(iter(get_available_devices()), None),
    )
    supervise(assignment, rank_info, os.environ)


@contextmanager
def _binding_servers_to(host: str) -> Iterator[None]:
    """Binds the servers that Horovod starts in the block to `host`, and stops its rendezvous server afterwards.

    Unpatched, Horovod listens on every interface whatever `nics` says, and never stops the rendezvous server.
    """
    from horovod.runner.common.util import network
    from horovod.runner.http import http_server

    servers: list[Any] = []
    _thread_state.servers = servers

    def find_port(make_server: Callable[[tuple[str, int]], Any]) -> tuple[Any, int]:
        server = make_server((host, 0))
        _thread_state.servers.append(server)
        return server, server.server_address[1]

    try:
        with patched(network, "find_port", find_port), patched(http_server, "find_port", find_port):
            yield
    finally:
        for server in servers:
            if isinstance(server, http_server.RendezvousHTTPServer):
                server.shutdown()
                server.server_close()
