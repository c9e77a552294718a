#!/usr/bin/env bash
# Sets up .venv-platforms with what the platform tests and the soak test need: an S3 server, and JARs that Spark lacks.
# The JARs stay out of Spark's own folder, so that the other tests run on Spark as users install it.
set -euo pipefail
exec >&2
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
venv=$PWD/.venv-platforms
pins=$(cat scripts/setup-platforms.sh scripts/fetch_platform_jars.py | cksum)
[[ $(cat "$venv/.installed" 2>/dev/null) != "$pins" ]] || exit 0

source scripts/package-index.sh
.venv/bin/uv venv --quiet --clear --python .venv/bin/python "$venv"
.venv/bin/uv pip install --quiet --python "$venv/bin/python" --compile-bytecode 'moto[s3]==5.2.7' flask flask-cors
.venv/bin/python scripts/fetch_platform_jars.py "$venv/jars"
echo "$pins" >"$venv/.installed"
