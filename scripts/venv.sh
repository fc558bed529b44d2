#!/usr/bin/env bash
# Usage: scripts/venv.sh DIR [arguments of `uv pip install`]
# Makes a virtual environment with torch, then installs the rest. Without a GPU it takes torch's CPU build.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1
shift
torch=2.13.0
python=${PYTHON:-python3}

# Every editable install builds in the checkout, so they take turns.
exec 9<scripts/venv.sh
flock 9

uv=scripts/uv.sh
[ -x "$folder/bin/python" ] || $uv venv --quiet --python "$python" "$folder"

links=()
for link in ${PIP_FIND_LINKS:-}; do links+=(--find-links "$link"); done
install() { $uv pip install --quiet --python "$folder/bin/python" "${links[@]}" "$@"; }

echo "Setting up $folder"
if ! $uv pip show --quiet --python "$folder/bin/python" torch && ! nvidia-smi -L >/dev/null 2>&1; then
  install "torch==$torch+cpu" 2>/dev/null || install --torch-backend cpu "torch==$torch" ||
    echo "No CPU build of torch could be had, so the default build is used." >&2
fi
install "$@"
