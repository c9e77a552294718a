#!/usr/bin/env bash
# Sets up .venv-NAME with the versions in constraints-NAME.txt, which are those of one of Databricks' ML runtimes.
# Usage: scripts/setup-stack.sh NAME     ("oldest", which is runtime 15.4, or "17.3")
set -euo pipefail
exec >&2
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
venv=$PWD/.venv-$1
constraints=constraints-$1.txt
pins=$(cat setup.cfg "$constraints" | cksum)
[[ $(cat "$venv/.installed" 2>/dev/null) != "$pins" ]] || exit 0

source scripts/package-index.sh
# pandas 1.5 has no wheels for later Pythons.
.venv/bin/uv venv --quiet --clear --python 3.11 "$venv"
install=(.venv/bin/uv pip install --quiet --python "$venv/bin/python" -c "$constraints")
UV_HTTP_RETRIES=0 "${install[@]}" --torch-backend cpu torch 2>/dev/null || true
"${install[@]}" --editable '.[spark,mlflow,documents]' hypothesis pytest pytest-xdist setuptools

spark_home=$(echo "$venv"/lib/python*/site-packages/pyspark)
mkdir -p "$spark_home/conf"
cp conf/spark/log4j2.properties "$spark_home/conf/"
scripts/find-java.sh "$PWD/.venv/jdk" "$spark_home/conf/spark-env.sh"
"$venv/bin/python" -m sparkhf.spark.delta_jars "$spark_home/jars"
echo "$pins" >"$venv/.installed"
