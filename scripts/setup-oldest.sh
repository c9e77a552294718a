#!/usr/bin/env bash
# Sets up .venv-oldest with the oldest versions that sparkhf supports, which are those of Databricks' ML runtime 15.4.
set -euo pipefail
exec >&2
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
venv=$PWD/.venv-oldest
pins=$(cat setup.cfg constraints-oldest.txt | cksum)
[[ $(cat "$venv/.installed" 2>/dev/null) != "$pins" ]] || exit 0

index=${PIP_INDEX_URL:-$(.venv/bin/python -m pip config get global.index-url 2>/dev/null || true)}
[[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
# pandas 1.5 has no wheels for later Pythons.
.venv/bin/uv venv --quiet --clear --python 3.11 "$venv"
install=(.venv/bin/uv pip install --quiet --python "$venv/bin/python" -c constraints-oldest.txt)
UV_HTTP_RETRIES=0 "${install[@]}" --torch-backend cpu torch 2>/dev/null || true
"${install[@]}" --editable '.[spark,mlflow]' hypothesis pytest pytest-xdist setuptools

spark_home=$(echo "$venv"/lib/python*/site-packages/pyspark)
mkdir -p "$spark_home/conf"
cp conf/spark/log4j2.properties "$spark_home/conf/"
scripts/find-java.sh "$PWD/.venv/jdk" "$spark_home/conf/spark-env.sh"
"$venv/bin/python" -m sparkhf.spark.delta_jars "$spark_home/jars"
echo "$pins" >"$venv/.installed"
