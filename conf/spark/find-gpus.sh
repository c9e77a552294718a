#!/usr/bin/env bash
# This is Spark's GPU discovery script. It lists the GPUs in CUDA_VISIBLE_DEVICES or, if that is unset, all of them.
set -euo pipefail
if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  gpus=$CUDA_VISIBLE_DEVICES
else
  gpus=$(nvidia-smi --query-gpu=index --format=csv,noheader)
fi
addresses=
for gpu in ${gpus//,/ }; do
  # CUDA ignores a negative index, and every index after it.
  [[ $gpu != -* ]] || break
  addresses+="${addresses:+, }\"$gpu\""
done
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
