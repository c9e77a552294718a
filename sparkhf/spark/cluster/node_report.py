"""What a node has. It imports only the standard library, so that it runs where packages are missing."""

import os
import platform
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

NEEDED = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "pandas", "pyarrow", "pydantic", "filelock")
OPTIONAL = ("sparkhf", "pyspark", "delta-spark", "mlflow", "mlflow-skinny", "horovod", "deepspeed", "ctranslate2")
# Each in a process of its own: a library built for another torch may crash as it loads.
TRIALS = {
    "torch": "import torch; print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep='\\n')",
    "horovod": "import horovod.torch as hvd; assert hvd.gloo_built() and hvd.init, 'it was built without Gloo'",
}


def describe_node() -> dict[str, Any]:
    versions = {}
    for name in (*NEEDED, *OPTIONAL):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    tried = {name: _run([sys.executable, "-c", code]) for name, code in TRIALS.items() if name in versions}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    listed = _run(["nvidia-smi", "-L"]) if shutil.which("nvidia-smi") else None
    return {
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "versions": versions,
        "cores": os.cpu_count(),
        "gpus": tried["torch"].stdout.split("\n")[:-1] if "torch" in tried and tried["torch"].stdout.strip() else [],
        "cards": listed.stdout.count("GPU ") if listed and not listed.returncode else 0,
        "tools": [tool for tool in ("ninja", "g++", "nvcc") if shutil.which(tool, path=path)],
        "broken": {name: run.stderr.strip().rpartition("\n")[2] for name, run in tried.items() if run.returncode},
    }


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)
