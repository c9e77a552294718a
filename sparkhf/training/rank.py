"""A rank's process, as the supervisor starts it."""

import faulthandler
import os
import pickle
import socket
import sys
import threading
import traceback

from sparkhf.engine.process import set_up_process
from sparkhf.errors import UsageError


def main() -> None:
    faulthandler.enable()
    assignment, seat = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        set_up_process(assignment.threads, keeps_memory=True)
        from sparkhf.training.gangs import GANGS

        gang = GANGS[seat.launcher](seat, assignment.size)
        assignment.work(gang)
        gang.leave()
    except UsageError as error:
        assignment.report_failure(seat.rank, str(error), usage=True)
    except Exception:  # noqa: BLE001 - the driver raises it
        message = f"Rank {seat.rank} on {socket.gethostname()} failed:\n{traceback.format_exc()}"
        assignment.report_failure(seat.rank, message)
    else:
        os._exit(0)
    # Not an orderly exit, in which the libraries would wait for the other ranks.
    os._exit(1)


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
