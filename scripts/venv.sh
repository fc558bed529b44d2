#!/usr/bin/env bash
# Usage: [PYTHON=interpreter] scripts/venv.sh [--torch] DIR [arguments of `uv pip install`]
# Makes a virtual environment if DIR has none, and installs into it at the versions that its file in locks/ gives.
# --torch first installs torch's CPU build, unless the machine has a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
torch=
if [ "$1" = --torch ]; then
  torch=2.13.0
  shift
fi
folder=$1
shift

# Every editable install builds in the checkout, so they take turns.
exec 9<scripts/venv.sh
flock 9

uv=scripts/uv.sh
[ -x "$folder/bin/python" ] || $uv venv --quiet --python "${PYTHON:-python3}" "$folder"

links=()
for link in ${PIP_FIND_LINKS:-}; do links+=(--find-links "$link"); done
install() { $uv pip install --quiet --python "$folder/bin/python" "${links[@]}" "$@"; }

echo "Setting up $folder"
lock=$(scripts/locks.sh path "$folder")
if [ -n "$torch" ]; then
  if ! $uv pip show --quiet --python "$folder/bin/python" torch && ! nvidia-smi -L >/dev/null 2>&1; then
    install "torch==$torch+cpu" 2>/dev/null || install --torch-backend cpu "torch==$torch" ||
      echo "No CPU build of torch could be had, so the default build is used." >&2
  fi
  # The locks are made with the CPU build. Another build needs other versions of packages such as triton.
  compgen -G "$folder/lib/python*/site-packages/torch-*+cpu.dist-info" >/dev/null || lock=
fi

if [ -f "$lock" ]; then
  install --constraints "$lock" "$@"
else
  echo "No lock fits this Python, processor and build of torch, so the versions are resolved afresh."
  install "$@"
fi
