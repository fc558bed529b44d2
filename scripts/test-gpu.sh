#!/usr/bin/env bash
# Usage: [PYTHON=interpreter] scripts/test-gpu.sh [--download PYTHON_VERSION]
# Tests and measures the GPU path with the torch, Triton and transformers that PYTHON has, and changes nothing there.
# The few other packages come from the registry or, if that folder exists, only from .wheels.
# --download fills .wheels for a machine of this processor that has no network.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
tools=(hypothesis pytest pytest-timeout)

if [ "${1:-}" = --download ]; then
  platforms=()
  for glibc in 17 27 28; do platforms+=(--platform "manylinux_2_${glibc}_$(uname -m)"); done
  mapfile -t needed < <(sed -n '/^dependencies = \[/,/^\]/s/^ *"\(.*\)",/\1/p' pyproject.toml)
  exec "$python" -m pip download --quiet --dest .wheels --only-binary :all: --python-version "$2" "${platforms[@]}" \
    --platform "manylinux2014_$(uname -m)" "${needed[@]}" "${tools[@]}" setuptools
fi

"$python" -c 'import torch, transformers' || {
  echo "$python lacks torch or transformers. Set PYTHON to the interpreter of an engine's environment." >&2
  exit 1
}

# The new environment sees PYTHON's packages after its own, and pip never removes one from outside it.
"$python" -m venv --clear --without-pip .venv-gpu
own=.venv-gpu/bin/python
"$python" -c 'import site; [print(f"import site; site.addsitedir({path!r})") for path in site.getsitepackages()]' \
  >"$($own -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
$own -m pip --version >/dev/null 2>&1 || $own -m ensurepip >/dev/null

source=()
[ ! -d .wheels ] || source=(--no-index --find-links .wheels)
$own -m pip install --quiet --disable-pip-version-check "${source[@]}" --editable . "${tools[@]}" >&2
$own -c 'import kvconnector.memory._kernel' || {
  echo "The C kernel was not built. Install a C compiler and the Python headers." >&2
  exit 1
}
exec $own -m tests.memory.gpu.report
