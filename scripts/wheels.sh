#!/usr/bin/env bash
# Usage: scripts/wheels.sh PYTHON OUTPUT
# Builds an sdist, and from it a manylinux wheel for every supported Python, and puts both in the folder OUTPUT.
# PYTHON is an interpreter that has the `wheels` dependency group.
set -euo pipefail
tools=$(cd "$(dirname "$1")" && pwd)
python=$tools/$(basename "$1")
output=$(realpath --canonicalize-missing "$2")
cd "$(dirname "$0")/.."

# The build runs in a copy, where it cannot pick up the files of an earlier build or leave its own in the checkout.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
tar --create --exclude '*.so' --exclude __pycache__ --exclude '*.egg-info' --exclude build \
  kvconnector plugins docs examples pyproject.toml setup.py MANIFEST.in ./*.md LICENSE | tar --extract --directory "$work/source"
cd "$work"

logged() { "$@" >>log 2>&1 || { cat log >&2; return 1; }; }

# Python's own link command may name its library folder, which would stay in the kernel as a search path.
logged env LDSHARED="${CC:-cc} -shared" "$python" -m build --no-isolation --outdir built source

# An install from source goes on without the kernel if it does not compile. A wheel must not.
if ! "$python" -m zipfile --list built/*.whl | grep '_kernel\.abi3\.so' >/dev/null; then
  cat log >&2
  echo "The C kernel did not compile, so no wheel was made. Install a C compiler and Python's headers." >&2
  exit 1
fi

# auditwheel fails if the kernel uses anything newer than glibc 2.17.
logged env PATH="$tools:$PATH" "$python" -m auditwheel repair --strip --plat "manylinux_2_17_$(uname -m)" --only-plat \
  --wheel-dir finished built/*.whl
mv built/*.tar.gz finished

mkdir -p "$output"
rm -f "$output"/kvconnector-*.whl "$output"/kvconnector-*.tar.gz
mv finished/* "$output"
ls "$output"/kvconnector-*
