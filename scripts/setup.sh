#!/usr/bin/env bash
# Sets up .venv with the pinned packages, a Java that Spark accepts, and the Delta JARs, and tunes Spark's start.
# It skips what is done.
# Usage: scripts/setup.sh [extra ...]     (extras of setup.cfg, besides those that the jobs use)
set -euo pipefail
exec >&2 # stdout is kept for the job that runs after this script.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
python=$venv/bin/python
cd "$root"

make_venv() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      "$candidate" -m venv "$venv"
      return
    fi
  done
  echo "The pinned versions need Python 3.11, 3.12 or 3.13. Install one, or name it: PYTHON=/path/to/python"
  exit 2
}

install_packages() {
  "$python" -m pip install --quiet "$(grep '^uv==' constraints.txt)"
  source scripts/package-index.sh
  # Without bytecode, every new Python worker would compile torch and transformers again.
  local install=("$venv/bin/uv" pip install --quiet --python "$python" --compile-bytecode -c constraints.txt)
  if [[ -n ${SPARKHF_TORCH:-} ]]; then
    "${install[@]}" --torch-backend "$SPARKHF_TORCH" torch torchvision
  elif [[ $(uname) == Linux ]] && ! nvidia-smi -L >/dev/null 2>&1; then
    UV_HTTP_RETRIES=0 "${install[@]}" --torch-backend cpu torch torchvision 2>/dev/null ||
      echo "No CPU-only build of torch can be reached: taking the larger default build."
  fi
  "${install[@]}" --editable ".[$1]"
}

[[ -x $venv/bin/pip ]] || make_venv
pins=$(cat setup.cfg constraints.txt | cksum)
missing=()
for extra in spark mlflow tune datasets vision audio documents generation endpoint server deepspeed "$@"; do
  [[ $(cat "$venv/.installed-$extra" 2>/dev/null) == "$pins" ]] || missing+=("$extra")
done
if ((${#missing[@]})); then
  echo "Installing sparkhf and its pinned packages into $venv (a few minutes the first time)."
  install_packages "$(IFS=, && echo "${missing[*]}")"
  for extra in "${missing[@]}"; do echo "$pins" >"$venv/.installed-$extra"; done
fi

spark_home=$("$python" -c 'import importlib.util as u; print(u.find_spec("pyspark").submodule_search_locations[0])')
mkdir -p "$spark_home/conf"
[[ -e $spark_home/conf/log4j2.properties ]] || cp conf/spark/log4j2.properties "$spark_home/conf/"
scripts/find-java.sh "$venv/jdk" "$spark_home/conf/java-home.sh"
"$python" -m sparkhf.spark.delta_jars "$spark_home/jars"
scripts/tune-jvm.sh "$python" "$spark_home"
