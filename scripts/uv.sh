#!/usr/bin/env bash
# Usage: scripts/uv.sh [arguments of uv]
# Runs the project's own copy of uv, which it installs on first use.
set -euo pipefail
folder=$(dirname "$0")/../.venv-uv
(
  flock 9
  [ -x "$folder/bin/uv" ] || { "${PYTHON:-python3}" -m venv "$folder" && "$folder/bin/pip" install --quiet uv; } >&2
) 9<"$0"
exec "$folder/bin/uv" "$@"
