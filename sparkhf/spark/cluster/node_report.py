"""Describes a node's packages, GPUs and build tools for `sparkhf doctor`.

This module imports only the standard library, so that it runs where packages are missing.
"""

import os
import platform
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

# Every node must have these packages.
REQUIRED_PACKAGES = (
    "torch",
    "transformers",
    "tokenizers",
    "safetensors",
    "numpy",
    "pandas",
    "pyarrow",
    "pydantic",
    "filelock",
)
OPTIONAL_PACKAGES = (
    "sparkhf",
    "pyspark",
    "delta-spark",
    "mlflow",
    "mlflow-skinny",
    "horovod",
    "deepspeed",
    "ctranslate2",
    "pypdfium2",
    "semantic-text-splitter",
)
# Each check runs in a new process, because a library that was built for another torch may crash as it loads.
IMPORT_CHECKS = {
    "torch": "import torch; print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep='\\n')",
    "horovod": "import horovod.torch as hvd; assert hvd.gloo_built() and hvd.init, 'it was built without Gloo'",
}


def describe_node() -> dict[str, Any]:
    """Returns a report on the node that this process runs on, which can be written as JSON.

    Its keys are "host", "python", "cores" and:
        versions: The version of each needed or optional package that is installed.
        gpus: The names of the GPUs that torch can use.
        cards: The number of GPUs that nvidia-smi lists, whether or not torch can use them.
        tools: The build tools for DeepSpeed's kernels that are installed.
        broken: The last line of the error, for each package that fails its import check.
    """
    versions = _installed_versions()
    checks = {name: _run([sys.executable, "-c", code]) for name, code in IMPORT_CHECKS.items() if name in versions}
    torch_output = checks["torch"].stdout if "torch" in checks else ""
    tool_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    return {
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "versions": versions,
        "cores": os.cpu_count(),
        "gpus": torch_output.split("\n")[:-1] if torch_output.strip() else [],
        "cards": _count_nvidia_smi_gpus(),
        "tools": [tool for tool in ("ninja", "g++", "nvcc") if shutil.which(tool, path=tool_path)],
        "broken": {name: _last_line(check.stderr) for name, check in checks.items() if check.returncode},
    }


def _installed_versions() -> dict[str, str]:
    versions = {}
    for name in (*REQUIRED_PACKAGES, *OPTIONAL_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _count_nvidia_smi_gpus() -> int:
    """Returns how many GPUs nvidia-smi lists, or 0 if it is absent or fails."""
    if not shutil.which("nvidia-smi"):
        return 0
    listing = _run(["nvidia-smi", "-L"])
    return 0 if listing.returncode else listing.stdout.count("GPU ")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)
