#!/usr/bin/env bash
# Builds Horovod against the torch in a Python environment, caches the wheel, and installs it there.
# It does nothing if that build is already installed.
# Usage: scripts/build-horovod.sh [PYTHON]     (by default .venv's, which is set up first)
# Wheels are cached under $SPARKHF_WHEELS, by default ~/.cache/sparkhf/wheels. HOROVOD_* variables reach the build.
set -euo pipefail
exec >&2
version=0.28.1

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
(($#)) || "$root/scripts/setup.sh"
python=${1:-$root/.venv/bin/python}

# Horovod's library works only with the exact torch and Python that it was built with.
build=$("$python" -c '
import hashlib, importlib.metadata as m, os, sys, sysconfig
options = sorted(item for item in os.environ.items() if item[0].startswith(("HOROVOD_GPU", "HOROVOD_NCCL")))
mark = hashlib.sha256(repr(options).encode()).hexdigest()[:8]
print("torch", m.version("torch"), sys.implementation.cache_tag, sysconfig.get_platform(), mark, sep="-")')
wheels=${SPARKHF_WHEELS:-$HOME/.cache/sparkhf/wheels}/horovod-$version-$build
stamp=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/horovod/.built-for
[[ $(cat "$stamp" 2>/dev/null) != "$build" ]] || exit 0

if ! compgen -G "$wheels/*.whl" >/dev/null; then
  if ! compiler=$(command -v "${CXX:-g++}") || ! command -v make >/dev/null; then
    echo "Building Horovod needs a C++20 compiler and make. Install them: apt-get install g++ make"
    exit 2
  fi
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  # CMake 4 refuses Horovod's files. The tools stay out of the user's environment.
  "$python" -m pip install --quiet --disable-pip-version-check --target "$scratch/tools" \
    'cmake<4' 'setuptools<81' wheel packaging
  # Horovod asks for C++17 and torch's headers need C++20; the last flag wins. Debug symbols would slow the build.
  printf '#!/bin/bash\nexec %q "$@" -std=c++20 -g0\n' "$compiler" >"$scratch/c++"
  chmod +x "$scratch/c++"
  echo "Building Horovod $version for $build. It takes about 6 minutes on two cores."
  if ! PYTHONPATH=$scratch/tools PATH=$scratch/tools/cmake/data/bin:$PATH CXX=$scratch/c++ \
    MAKEFLAGS=-j$(getconf _NPROCESSORS_ONLN) \
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
    "$python" -m pip wheel --no-build-isolation --no-deps --no-cache-dir --no-binary horovod \
    --wheel-dir "$scratch/wheel" "horovod==$version" >"$scratch/log" 2>&1; then
    tail -n 40 "$scratch/log"
    echo "Horovod did not build. Training works without it, with --launcher torch."
    exit 1
  fi
  mkdir -p "$wheels"
  cp "$scratch"/wheel/*.whl "$wheels/partial"
  mv "$wheels/partial" "$wheels/$(basename "$scratch"/wheel/*.whl)"
fi

install=("$python" -m pip install --quiet --disable-pip-version-check)
"${install[@]}" --force-reinstall --no-deps "$wheels"/*.whl
"${install[@]}" "$wheels"/*.whl # This adds its dependencies, and replaces none that are installed.
"$python" -c 'import horovod.torch as hvd; assert hvd.gloo_built()'
echo "$build" >"$stamp"
echo "Horovod is installed. For other nodes with the same torch, its wheel is in $wheels"
