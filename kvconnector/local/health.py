"""Checks a tier's free space and file system, for `kvconnector doctor`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from kvconnector.backend import Health
from kvconnector.base import cgroups, defaults, mounts
from kvconnector.base.units import size
from kvconnector.local import placement
from kvconnector.local.capacity import Wish
from kvconnector.local.folder import Folder
from kvconnector.local.index.queries import IndexQueries


def check(folder: Folder, index: IndexQueries | None, wish: Wish) -> Health:
    """Return the usage of the tier in `folder`, with warnings. Raises `ConfigError` or `OSError` if it is unusable.

    `index` is None if the tier has no store yet.
    """
    place = mounts.nearest_existing(folder.path)
    if not os.access(place, os.W_OK | os.X_OK):
        raise OSError(f"{str(place)!r} cannot be written to: set {folder.variable} to another path")
    if (nearest := next(filter(os.path.lexists, (folder.path, *folder.path.parents)))) != place:
        raise OSError(f"{str(nearest)!r} is not a folder: set {folder.variable} to another path")
    stored, used, allocated = None, 0, 0
    if index:
        index.locked(lambda _: None)  # raises if a stopped process holds the write lock, which blocks all saves
        stored = index.capacity()
        used = sum(count.bytes for count in index.counts())
        for path in index.store.iterdir():
            with suppress(FileNotFoundError):  # evicted meanwhile
                allocated += min((seen := path.stat()).st_size, seen.st_blocks * 512)
    default = defaults.default_dram_size if folder.tier == "dram" else defaults.default_disk_size
    usage, wish = shutil.disk_usage(place), wish.as_allowed_in(folder)
    capacity = wish.granted(stored) or default(place)
    warnings = [
        *placement.drawbacks(folder, None if wish.size else capacity),
        *_warnings(folder, capacity, usage.free + allocated if usage.total else None, mounts.kind_of(place)),
        *filter(None, [wish.conflict(folder, stored)]),
    ]
    return Health(used, capacity, usage.free if usage.total else None, warnings)


def _warnings(folder: Folder, capacity: int, room: int | None, file_system: str | None) -> Iterator[str]:
    """Yield a message, with a remedy, for each choice of the user's that will cost hits or speed."""
    variable, in_dram = folder.variable, folder.tier == "dram"
    size_variable, where = folder.size_variable, folder.label
    if in_dram and file_system and file_system not in mounts.IN_MEMORY | mounts.ON_A_NETWORK:
        yield f"{where} is on {file_system}, not in memory: set {variable} to a folder on a tmpfs"
    elif not in_dram and file_system in mounts.IN_MEMORY:
        yield f"{where} is in memory, and will not survive a reboot: set {variable} to a folder on a disk"
    if room is not None and room < capacity:
        yield (
            f"{where} may take {size(capacity)}, but its file system has room for only {size(room)}: "
            f"lower {size_variable}, or {placement.ENLARGE if in_dram else f'set {variable} to a larger disk'}"
        )
    if in_dram and capacity > (memory := cgroups.memory_bytes()) * 0.9:
        yield f"{where} may take {size(capacity)} of {size(memory)} of memory: lower {size_variable}"
