#!/usr/bin/env bash
# Usage: scripts/servers.sh
# Installs conda-forge's builds of the servers and tools that the tests run, in .venv-servers.
set -euo pipefail
cd "$(dirname "$0")/.."
packages=(kubernetes-helm=4.2.0 prometheus=2.34.0 minio-server=2025.01.20.14.49.07 valkey-server=9.1.0)

exec 9<scripts/servers.sh
flock 9
[ "$(cat .venv-servers/done 2>/dev/null)" != "${packages[*]}" ] || [ ! -e .venv-servers/bin/promtool ] || exit 0
command -v micromamba >/dev/null || { echo "Install micromamba, which fetches the programs that the tests run." >&2; exit 1; }
echo "Installing ${packages[*]}"
rm -rf .venv-servers
micromamba create --quiet --yes --prefix "$PWD/.venv-servers" --override-channels --channel conda-forge "${packages[@]}"
scripts/promtool.sh .venv-servers/bin
echo "${packages[*]}" >.venv-servers/done
