"""Checks a tier's free space and file system, for `kvconnector doctor`."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvconnector.backend import Health
from kvconnector.base import defaults
from kvconnector.base.pages import whole_pages
from kvconnector.base.units import size
from kvconnector.local.folder import Folder
from kvconnector.local.index.queries import IndexQueries

_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")
_ON_A_NETWORK = ("nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "fuse.glusterfs", "fuse.sshfs")
_TOO_SMALL = 256 << 20  # a few thousand tokens of a mid-sized model
_ENLARGE = "enlarge it (Docker: --shm-size; Kubernetes: an emptyDir with medium: Memory)"


def check(folder: Folder, index: IndexQueries | None, wanted: int | None) -> Health:
    """Return the usage of the tier in `folder`, with warnings. Raises `ConfigError` or `OSError` if it is unusable.

    `index` is None if the tier has no store yet. `wanted` is the configured size, if there is one.
    """
    place = defaults.nearest_existing(folder.path)
    if not os.access(place, os.W_OK | os.X_OK):
        raise OSError(f"{str(place)!r} cannot be written to: set {folder.variable} to another path")
    stored, used, allocated = None, 0, 0
    if index:
        index.locked(lambda _: None)  # raises if a stopped process holds the write lock, which blocks all saves
        stored = index.capacity()
        used = sum(count * whole_pages(scope.layout.block_bytes) for scope, count in index.counts().items())
        for path in index.store.iterdir():
            with suppress(FileNotFoundError):  # evicted meanwhile
                allocated += path.stat().st_size
    default = defaults.default_dram_size if folder.tier == "dram" else defaults.default_disk_size
    usage = shutil.disk_usage(place)
    free = usage.free if usage.total else None
    room = _Room(folder, bool(wanted), wanted or stored or default(place), stored, allocated, free, _kind(place))
    return Health(used, room.capacity, free, list(room.warnings()))


@dataclass(frozen=True)
class _Room:
    """A tier's sizes. An engine with these settings would get `capacity`; the store now has `stored_capacity`."""

    folder: Folder
    chosen: bool  # whether the user has set the capacity
    capacity: int
    stored_capacity: int | None
    allocated: int
    free: int | None  # free bytes of the file system, or None if it has no limit
    file_system: str | None

    def warnings(self) -> Iterator[str]:
        """Yield a message, with a remedy, for each problem that will cost hits or speed."""
        tier, variable, in_dram = self.folder.tier, self.folder.variable, self.folder.tier == "dram"
        size_variable, where = f"KVC_{tier.upper()}_SIZE", f"the {tier} tier in {str(self.folder.root)!r}"
        enlarge = _ENLARGE if in_dram else "free some space"
        if self.file_system in _ON_A_NETWORK:
            yield f"{where} is on {self.file_system}, where its index is not safe: set {variable} to a local folder"
        elif in_dram and self.file_system and self.file_system not in _IN_MEMORY:
            yield f"{where} is on {self.file_system}, not in memory: set {variable} to a folder on a tmpfs"
        elif not in_dram and self.file_system in _IN_MEMORY:
            yield f"{where} is in memory, and will not survive a reboot: set {variable} to a folder on a disk"
        if self.free is not None and self.free + self.allocated < self.capacity:
            yield (
                f"{where} may take {size(self.capacity)}, but its file system has room for only "
                f"{size(self.free + self.allocated)}: {enlarge}, or lower {size_variable}"
            )
        elif not self.chosen and self.capacity < _TOO_SMALL:
            yield f"{where} takes only {size(self.capacity)} of its file system: {enlarge}, and set {size_variable}"
        if in_dram and self.capacity > (memory := defaults.memory_bytes()) * 0.9:
            yield f"{where} may take {size(self.capacity)} of {size(memory)} of memory: lower {size_variable}"
        if self.stored_capacity and self.capacity < self.stored_capacity:
            yield (
                f"an engine with these settings would shrink {where} from {size(self.stored_capacity)} to "
                f"{size(self.capacity)} for every process: unset {size_variable}, unless that is meant"
            )


def _kind(folder: Path) -> str | None:
    """Return the type of the folder's file system. Of two mounts on the same path, the later one counts."""
    real, kinds = Path(os.path.realpath(folder)), {}
    with suppress(OSError):
        for line in Path("/proc/self/mounts").read_bytes().splitlines():
            _, point, kind = line.split(b" ")[:3]
            point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
            kinds[Path(os.fsdecode(point))] = os.fsdecode(kind)
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), None)
