#!/usr/bin/env bash
# Usage: scripts/test-python.sh VERSION [arguments of pytest]
# Installs the package on that version of Python, without torch, and runs tests against the installed copy.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$1
shift
folder=$PWD/.venv-$version

works() { "$1" -c "import sqlite3, sys; sys.exit(not sys.version.startswith('$version.'))" 2>/dev/null; }

find_python() {
  for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
    "$(scripts/uv.sh python find --quiet --no-project "$version" 2>/dev/null)" "$folder-conda/bin/python"; do
    works "$python" && return
  done
  command -v micromamba >/dev/null &&
    micromamba create --quiet --yes --prefix "$folder-conda" --override-channels --channel conda-forge "python=$version" &&
    works "$python"
}

if ! works "$folder/bin/python"; then
  find_python || {
    echo "Python $version was not found. Put python$version on PATH, install it with pyenv or uv, or install micromamba." >&2
    exit 1
  }
  scripts/uv.sh venv --quiet --clear --python "$("$python" -c 'import sys; print(sys.executable)')" "$folder"
fi

# In a copy, so that the build litters nothing and the tests cannot import the checkout.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
tar --create --exclude '*.so' --exclude __pycache__ kvconnector plugins pyproject.toml README.md LICENSE |
  tar --extract --directory "$work/source"
cp -r tests pyproject.toml "$work"
echo "torch; sys_platform == 'never'" >"$work/overrides.txt"
scripts/uv.sh pip install --quiet --python "$folder/bin/python" --overrides "$work/overrides.txt" \
  --reinstall-package kvconnector "$work/source[testing]" pytest-timeout

cd "$work"
env -u PYTHONPATH "$folder/bin/python" -m pytest "$@"
