"""The default folders and sizes of the DRAM and disk tiers."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LARGEST_DEFAULT_DISK = 256 << 30


def default_dram_dir() -> Path:
    return Path(f"/dev/shm/kvconnector-{os.geteuid()}")


def default_disk_dir() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path(os.path.expanduser("~/.cache")).absolute()) / "kvconnector"


def nearest_existing(path: Path) -> Path:
    """Return the folder on whose file system `path` is, or would be made."""
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def memory_bytes() -> int:
    """Return the memory that this container or machine has."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(name).read_text()))
    return memory


def default_dram_size(folder: Path) -> int:
    """Take a quarter of the memory, and at most half of the tmpfs."""
    return min(memory_bytes() // 4, shutil.disk_usage(folder).total // 2 or 1 << 60)


def default_disk_size(folder: Path) -> int:
    """Take a quarter of the free space, up to 256 GiB."""
    return min(shutil.disk_usage(folder).free // 4, _LARGEST_DEFAULT_DISK)
