"""The default folders and sizes of the DRAM and disk tiers."""

import os
import shutil
from pathlib import Path

from kvconnector.base import cgroups
from kvconnector.base.private_folder import Audience

_LARGEST_DEFAULT_DISK = 256 << 30
_ENGINE_SHM = 256 << 20  # vLLM's workers refuse to start, or restart, with less than 160 MiB free in /dev/shm


def default_dram_dir(group: int | None = None) -> Path:
    return Path(f"/dev/shm/kvconnector{Audience(group).suffix}")


def default_disk_dir() -> Path:
    """Return the folder in the user's cache. A user without a home is given `/`, as in a container."""
    caches = map(Path, (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"), "/.cache"))
    return next(filter(Path.is_absolute, caches)) / "kvconnector"


def default_dram_size(folder: Path) -> int:
    """Take a quarter of the memory, and at most half of the tmpfs. Of a small one, leave what an engine needs."""
    total = shutil.disk_usage(folder).total or 1 << 60
    spare = max(total - _ENGINE_SHM, total // 8) if total > _ENGINE_SHM // 2 else total
    return min(cgroups.memory_bytes() // 4, total // 2, spare)


def default_disk_size(folder: Path) -> int:
    """Take a quarter of the free space, up to 256 GiB."""
    return min(shutil.disk_usage(folder).free // 4, _LARGEST_DEFAULT_DISK)
