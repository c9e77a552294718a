#!/usr/bin/env bash
# Sets up .venv-llama with llama.cpp's server from conda-forge, for tests/servers.
set -euo pipefail
exec >&2
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ ! -x .venv-llama/bin/llama-server ]] || exit 0

installer=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "llama.cpp comes from conda-forge. Install micromamba, mamba or conda first."
  exit 2
}
"$installer" create --yes --quiet --prefix "$PWD/.venv-llama" --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
