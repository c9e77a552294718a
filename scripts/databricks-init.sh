#!/usr/bin/env bash
# This cluster init script installs what DeepSpeed and Horovod need on every node. It keeps the runtime's torch.
# Set SPARKHF_HOROVOD_WHEELS to a folder in a Volume with the wheel that scripts/build-horovod.sh made on this runtime.
set -euo pipefail
python=${SPARKHF_PYTHON:-/databricks/python/bin/python}
install=("$python" -m pip install --quiet --disable-pip-version-check)

if ! command -v g++ >/dev/null || ! command -v make >/dev/null; then
  apt-get update -qq
  apt-get install -qq --yes g++ make
fi
# Packages that the runtime already has are not upgraded.
"${install[@]}" 'deepspeed>=0.14' ninja cloudpickle psutil pyyaml
if [[ -n ${SPARKHF_HOROVOD_WHEELS:-} ]]; then
  "${install[@]}" "$SPARKHF_HOROVOD_WHEELS"/horovod-*.whl
fi
