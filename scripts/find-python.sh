#!/usr/bin/env bash
# Usage: scripts/find-python.sh VERSION
# Prints the path of an interpreter of that version. If the machine has none, micromamba installs one in the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$1
conda=$PWD/.venv-$version-conda

found() {
  "$1" -c "import sqlite3, sys; print(sys.executable) if sys.version.startswith('$version.') else sys.exit(1)" 2>/dev/null
}

for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python "$conda/bin/python" \
  "$(scripts/uv.sh python find --quiet --no-project --system "$version" 2>/dev/null)"; do
  found "$python" && exit
done
command -v micromamba >/dev/null &&
  micromamba create --quiet --yes --prefix "$conda" --override-channels --channel conda-forge "python=$version" >&2 &&
  found "$conda/bin/python" && exit
echo "Python $version was not found. Put python$version on PATH, install it with pyenv or uv, or install micromamba." >&2
exit 1
