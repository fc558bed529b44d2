#!/usr/bin/env bash
# Usage: scripts/test-wheel.sh DIR [arguments of pytest]
# Installs the wheel from dist/ into the environment in DIR, and runs tests there that cannot import the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/$1/bin/python
shift

scripts/uv.sh pip install --quiet --python "$python" --no-deps --reinstall dist/*.whl

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r tests docs examples README.md pyproject.toml "$work"
ln -s "$PWD/.venv-servers" "$work"
cd "$work"
env -u PYTHONPATH "$python" -m pytest "$@"
