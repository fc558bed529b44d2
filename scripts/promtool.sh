#!/usr/bin/env bash
# Usage: scripts/promtool.sh FOLDER
# Puts promtool into FOLDER. conda-forge's Prometheus lacks it, and installing Debian's would start a server.
set -euo pipefail
folder=$(realpath "$1")
if command -v promtool >/dev/null; then
  cp "$(command -v promtool)" "$folder"
  exit
fi
command -v apt-get >/dev/null || { echo "Put promtool, which comes with Prometheus, on PATH." >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial
private=(--quiet=2 --option "Dir::State::Lists=$work/lists" --option "Dir::Cache=$work" --option "APT::Sandbox::User=$(id -un)")
apt-get "${private[@]}" update
# It has a package of its own from Debian 13 on.
apt-get "${private[@]}" download promtool 2>/dev/null || apt-get "${private[@]}" download prometheus
dpkg-deb --extract ./*.deb .
cp usr/bin/promtool "$folder"
