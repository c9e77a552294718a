"""What the launcher tests have ranks do."""

import json
import os
import signal
from unittest.mock import patch

import psutil


class Interrupted(Exception):
    pass


def fit_until(recipe, gang, step):
    """Stops as a kill would, when that step is to begin."""
    from sparkhf.training import loop

    rate_factor = loop.rate_factor

    def or_stop(now, *others):
        if now == step:
            raise Interrupted
        return rate_factor(now, *others)

    try:
        with patch.object(loop, "rate_factor", or_stop):
            recipe.fit(gang)
    except Interrupted:
        return
    raise AssertionError(f"the run never came to step {step}")


def fit_all(recipes, interrupted, tests_pid, report, gang):
    """One launch serves many runs, as starting ranks is most of a tiny run's time."""
    fit_until(interrupted, gang, step=7)
    resumed_from = interrupted.run.state().step
    for recipe in (*recipes, interrupted):
        recipe.fit(gang)
    if gang.rank == 0:
        tests = psutil.Process(tests_pid)
        sockets = [each for process in (tests, *tests.children(recursive=True)) for each in _sockets(process)]
        addresses = sorted({address.ip for each in sockets for address in (each.laddr, each.raddr) if address})
        listening = sum(each.status == "LISTEN" for each in _sockets(psutil.Process()))
        report.write_text(json.dumps({"addresses": addresses, "listening": listening, "resumed_from": resumed_from}))


def _sockets(process):
    try:
        # The test process may also hold a connection to the model hub.
        return [each for each in process.net_connections("tcp") if not each.raddr or each.raddr.port not in (80, 443)]
    except psutil.NoSuchProcess:
        return []


def fail_on_rank_1(how, pids, gang):
    everyone = gang.gather(os.getpid())
    if gang.rank == 1:
        pids.write_text(json.dumps(everyone))
        if how == "raises":
            raise OSError("the disk is on fire")
        print("last words", flush=True)
        os.kill(os.getpid() if how == "dies" else os.getppid(), signal.SIGKILL)
        signal.pause()
    gang.gather(None)
