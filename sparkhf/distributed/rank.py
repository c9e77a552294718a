"""The program that a rank's process runs. Its supervisor starts it, and pickles its assignment to its stdin."""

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
from sparkhf.distributed.shared_paths import poll_seconds
from sparkhf.engine.runtime.devices import choose_device
from sparkhf.engine.runtime.process import gc_paused, set_up_process
from sparkhf.errors import UsageError


def main() -> None:
    """Joins the process group, does the assignment's work, and exits. A failure is reported to the driver."""
    faulthandler.enable()
    with gc_paused():
        assignment, rank_info = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    try:
        with gc_paused():
            set_up_process(assignment.threads, keeps_memory=True)
            position_on_node = (rank_info.local_rank, rank_info.local_size)
            # The device is chosen first, because importing transformers may start CUDA and so fix the GPUs' order.
            device = choose_device(assignment.device, rank_info.gpu, assignment.gpu_share, position_on_node)
            import transformers.modeling_utils  # noqa: F401

            from sparkhf.distributed.process_groups import PROCESS_GROUPS

            gc.freeze()

        group = PROCESS_GROUPS[rank_info.launcher](rank_info, assignment.size, device)
        assignment.work(group)
        # Scoring ranks may end hours apart, so a barrier in torch.distributed or Horovod would time out.
        write_message(assignment.message_path(rank_info.rank, "worked"), True)
        while len(assignment.message_paths("worked")) < assignment.size:
            time.sleep(poll_seconds(assignment.folder))
        group.leave()
    except UsageError as error:
        assignment.report_failure(rank_info.rank, str(error), is_usage_error=True)
    except Exception:  # noqa: BLE001 - The driver raises it.
        message = f"Rank {rank_info.rank} on {socket.gethostname()} failed:\n{traceback.format_exc()}"
        assignment.report_failure(rank_info.rank, message)
    else:
        os._exit(0)
    # In an orderly exit, the libraries would wait for the other ranks.
    os._exit(1)


def _exit_with_supervisor() -> None:
    """Ends this process when its stdin closes, which happens when the supervisor ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
