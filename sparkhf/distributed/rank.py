"""A rank's process, as the supervisor starts it."""

import faulthandler
import gc
import os
import pickle
import socket
import sys
import threading
import time
import traceback

from sparkhf.distributed.messages import write_message
from sparkhf.engine.runtime.devices import choose_device
from sparkhf.engine.runtime.process import gc_paused, set_up_process
from sparkhf.errors import UsageError


def main() -> None:
    faulthandler.enable()
    with gc_paused():
        assignment, rank_info = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    try:
        with gc_paused():
            set_up_process(assignment.threads, keeps_memory=True)
            place = rank_info.local_rank, rank_info.local_size
            # Before transformers, which may start CUDA and so fix the order of the cards.
            device = choose_device(assignment.device, rank_info.gpu, assignment.gpu_share, place)
            import transformers.modeling_utils  # noqa: F401

            from sparkhf.distributed.process_groups import PROCESS_GROUPS

            gc.freeze()

        group = PROCESS_GROUPS[rank_info.launcher](rank_info, assignment.size, device)
        assignment.work(group)
        # Ranks that score may end hours apart, and a wait in the gang's own library would time out.
        write_message(assignment.message_path(rank_info.rank, "worked"), True)
        while len(assignment.message_paths("worked")) < assignment.size:
            time.sleep(0.1)
        group.leave()
    except UsageError as error:
        assignment.report_failure(rank_info.rank, str(error), usage=True)
    except Exception:  # noqa: BLE001 - the driver raises it
        message = f"Rank {rank_info.rank} on {socket.gethostname()} failed:\n{traceback.format_exc()}"
        assignment.report_failure(rank_info.rank, message)
    else:
        os._exit(0)
    # Not an orderly exit, in which the libraries would wait for the other ranks.
    os._exit(1)


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
