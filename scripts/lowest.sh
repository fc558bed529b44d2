#!/usr/bin/env bash
# Usage: scripts/lowest.sh DIR PYTHON_VERSION EXTRA...
# Makes an environment with the lowest version that pyproject.toml allows of each direct dependency, those of the
# extras included. torch comes from conda-forge, which has CPU builds of old versions; PyPI has only CUDA builds.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1 python=$2
shift 2
command -v micromamba >/dev/null || { echo "Install micromamba, which fetches an old CPU build of torch." >&2; exit 1; }

# Exact versions, so that lower bounds which contradict each other fail instead of being raised silently.
lowest=$(scripts/uv.sh pip compile --quiet --no-deps --no-header --no-annotate --resolution lowest-direct \
  --python-version "$python" "${@/#/--extra=}" pyproject.toml)
torch=$(sed -n 's/^torch==//p' <<<"$lowest")

rm -rf "$folder" "$folder-conda"
micromamba create --quiet --yes --prefix "$PWD/$folder-conda" --override-channels --channel conda-forge \
  "python=$python" "pytorch=$torch=cpu_generic*"
scripts/uv.sh venv --quiet --system-site-packages --python "$folder-conda/bin/python" "$folder"
grep -v '^torch==' <<<"$lowest" >"$folder/lowest.txt"
scripts/venv.sh "$folder" --requirements "$folder/lowest.txt" pytest-timeout
