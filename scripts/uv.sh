#!/usr/bin/env bash
# Usage: scripts/uv.sh [arguments of uv]
# Runs the project's own copy of uv, which it installs on first use.
set -euo pipefail
root=$(dirname "$0")/..
folder=$root/.venv-uv
(
  flock 9
  if [ ! -x "$folder/bin/uv" ]; then
    locked=$(grep --no-filename --no-messages '^uv==' "$root"/locks/*/venv.txt | head -n 1 || true)
    "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/pip" install --quiet "${locked:-uv}"
  fi >&2
) 9<"$0"
exec "$folder/bin/uv" "$@"
