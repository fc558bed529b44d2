#!/usr/bin/env bash
# Usage: scripts/system-packages.sh [more Debian packages]
# Installs what the tests need and this machine lacks: Mooncake's libraries, libfuse, iproute2, etcd, and a Valkey or Redis server.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

has() { command -v "$1" >/dev/null; }
libraries=$(ldconfig -p 2>/dev/null || true)

missing=()
for pair in libibverbs.so.1:libibverbs1 libnuma.so.1:libnuma1 libcurl.so.4:libcurl4 libfuse3.so.3:libfuse3-3; do
  [[ $libraries == *"${pair%:*} "* ]] || missing+=("${pair#*:}")
done
has ip || missing+=(iproute2)
has unshare && has nsenter || missing+=(util-linux)
has etcd || missing+=(etcd-server)
has valkey-server || has redis-server || missing+=(redis-server)
for package in "$@"; do
  if ! has dpkg-query; then
    echo "Make sure that this system has what Debian calls $package." >&2
  elif [[ $(dpkg-query --show --showformat '${db:Status-Status}' -- "$package" 2>/dev/null) != installed ]]; then
    missing+=("$package")
  fi
done
[ ${#missing[@]} -gt 0 ] || exit 0

if ! has apt-get; then
  echo "The tests need what Debian calls: ${missing[*]}" >&2
  echo "Install this system's equivalents. On Fedora: dnf install libibverbs numactl-libs libcurl fuse3-libs iproute util-linux etcd valkey" >&2
  exit 1
fi
as_root=()
if [ "$(id -u)" -ne 0 ]; then
  has sudo || { echo "As root, run: apt-get install ${missing[*]}" >&2; exit 1; }
  as_root=(sudo)
fi

echo "Installing ${missing[*]}"
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get --quiet=2 --option DPkg::Lock::Timeout=300)
"${apt[@]}" update
"${apt[@]}" install --no-install-recommends -- "${missing[@]}"
