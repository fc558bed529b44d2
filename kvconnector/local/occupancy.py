"""Reads how full a tier is and what it has evicted, without creating a store, changing one or reading its runs."""

from pathlib import Path

from kvconnector.backend import Occupancy
from kvconnector.base.acting import acting_as
from kvconnector.local.folder import Folder, is_current
from kvconnector.local.index import evictions, tables
from kvconnector.local.index.queries import IndexQueries
from kvconnector.local.index.run import POSITION

_USED = {
    "dram": (
        "SELECT value - (SELECT coalesce(sum(slot), 0) FROM holes) "
        "- (SELECT value FROM counters WHERE name = 'released') "
        f"- (SELECT coalesce(sum(slot * length(positions) / {POSITION.itemsize}), 0) FROM reservations) AS used "
        "FROM counters WHERE name = 'end'"
    ),
    "disk": "SELECT coalesce(sum(size - freed), 0) AS used FROM segments",
}


def read(folder: Folder) -> list[Occupancy]:
    """Return this user's tier in `folder`. For root, if it has none there, return those of all other users."""
    own = folder.located()
    if folder.audience.user != 0 or own.path.exists():
        return _read(own.tier, own)
    found = []
    for name, other in folder.of_other_users().items():
        with acting_as(other.audience.user, other.path.lstat().st_gid):
            found += _read(name, other)
    return found


def _read(name: str, folder: Folder) -> list[Occupancy]:
    # The index is opened for each reading. One that stayed open would go on showing a store that has been replaced.
    if not (index := IndexQueries.of(folder)):
        return []
    if not is_current(index.store):
        raise OSError("its store is of an older format, which the next engine will convert")
    with index.reading() as txn:
        capacity, evicted = tables.counter(txn, "capacity"), evictions.totals(txn)
        ((used,),) = txn.numbers("used", _USED[folder.tier])
    return [Occupancy(name, _identify(folder), used, capacity, evicted)] if capacity else []


def _identify(folder: Folder) -> str:
    """Name the folder alike in all containers that mount it, and differently on each machine."""
    above = folder.path.parent.stat()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {above.st_dev} {above.st_ino} {folder.path.name}"
