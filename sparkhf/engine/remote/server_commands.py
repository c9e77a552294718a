"""The command line and the environment of a node's server."""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkhf.engine.runtime.devices import DEVICE_FILES, VISIBLE_DEVICES
from sparkhf.errors import UsageError

HOST = "127.0.0.1"
# The model's files are all on the node, so a server has no reason to ask any other host, or to listen for one.
OFFLINE_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
}
# Spark limits a worker's threads to its task's cores, and the server works for all tasks. It is sent no key.
DROPPED_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM", "VLLM_API_KEY")
# A task keeps this many requests in flight, unless "max_concurrency" is given. A GPU gains by a large batch.
GPU_REQUESTS_PER_TASK = 128
CPU_REQUESTS_PER_TASK = 4


@dataclass(frozen=True)
class ServerCommand:
    """How to start a server for a model.

    Attributes:
        server: The setting "server".
        embeds: Whether the task is feature-extraction.
        device: The setting "device".
    """

    server: str
    embeds: bool = False
    trust_remote_code: bool = False
    device: str = "auto"

    def arguments(self, model_folder: Path, port: int) -> list[str]:
        """Returns the command line. No shell reads it. Raises UsageError if the node lacks the program."""
        if self.server in ("vllm", "transformers"):
            template = [self.server, "serve", "{model}", "--host", HOST, "--port", "{port}"]
            template += ["--trust-remote-code"] * self.trust_remote_code
            template += ["--runner", "pooling"] * self.embeds
        else:
            template = shlex.split(self.server)
        # A worker's PATH need not have the programs of its own Python environment.
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        program = shutil.which(template[0], path=search_path)
        if program is None:
            raise UsageError(f'{socket.gethostname()} has no program "{template[0]}". Install it on every node.')
        filled = [part.replace("{port}", str(port)).replace("{model}", str(model_folder)) for part in template[1:]]
        return [program, *filled]

    def environment(self, gpus: Sequence[str]) -> dict[str, str]:
        """Returns the server's variables. It sees the `gpus` that Spark gave the task or, without any, all GPUs."""
        variables = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
        variables |= OFFLINE_VARIABLES
        mask = os.environ.get(VISIBLE_DEVICES)
        if self.device == "cpu":
            variables[VISIBLE_DEVICES] = ""
        elif gpus and (mask is None or set(gpus) <= set(mask.split(","))):
            variables[VISIBLE_DEVICES] = ",".join(gpus)
            if mask is None:
                # Spark's addresses are nvidia-smi's numbers, and CUDA would number the fastest GPU first.
                variables.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return variables

    def has_gpu(self, gpus: Sequence[str]) -> bool:
        """Returns whether the server gets a GPU. Raises UsageError if it must, and the node has none."""
        has_gpu = self.device != "cpu" and (bool(gpus) or any(DEVICE_FILES.glob("nvidia[0-9]*")))
        if self.device == "cuda" and not has_gpu:
            raise UsageError(f'"device" is "cuda", but {socket.gethostname()} has no GPU.')
        return has_gpu

    def requests_per_task(self, gpus: Sequence[str]) -> int:
        # `transformers serve` answers one request at a time.
        batches_requests = self.has_gpu(gpus) and self.server != "transformers"
        return GPU_REQUESTS_PER_TASK if batches_requests else CPU_REQUESTS_PER_TASK
