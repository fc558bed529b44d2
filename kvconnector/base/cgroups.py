"""Reads the memory limits of this process's cgroup and of those above it, in both versions of cgroups."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvconnector.base import mounts

_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# What the kernel cannot reclaim without swap, as version 2 and version 1 name it. The page cache is not among it.
_HELD = frozenset({"anon", "shmem", "kernel", "total_rss", "total_shmem"})
_RESERVE_SHARE = 10


def memory_bytes() -> int:
    """Return the memory that this container or machine has."""
    return min((limit for _, limit in _limits()), default=_physical_bytes())


def spare_bytes() -> int:
    """Return how much more memory may be taken for good, with a tenth of each limit left for the engine to grow."""
    spare = 1 << 60
    for folder, limit in _limits():
        with suppress(OSError, ValueError):
            rows = map(str.split, (folder / "memory.stat").read_text().splitlines())
            spare = min(spare, limit - limit // _RESERVE_SHARE - sum(int(n) for name, n in rows if name in _HELD))
    return spare


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limits() -> Iterator[tuple[Path, int]]:
    for path in _limit_files():
        with suppress(OSError, ValueError):  # "max" stands for no limit
            if (limit := int(path.read_bytes())) < _physical_bytes():
                yield path.parent, limit


@functools.cache
def _limit_files() -> list[Path]:
    return [folder / name for folder in folders() for name in _LIMITS if os.path.exists(folder / name)]


def folders() -> list[Path]:
    """Return the folders of this process's memory cgroup and its ancestors, as far up as they are mounted."""
    found: list[Path] = []
    mounted = mounts.listed()
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, own = line.split(":", 2)
            for mount in mounted:
                is_v1 = mount.kind == "cgroup" and "memory" in mount.options and "memory" in controllers.split(",")
                if (is_v1 or (mount.kind == "cgroup2" and not controllers)) and Path(own).is_relative_to(mount.root):
                    inside = Path(own).relative_to(mount.root)
                    found += [mount.point / folder for folder in (inside, *inside.parents)]
    return found
