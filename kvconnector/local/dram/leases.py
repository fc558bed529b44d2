"""Keeps leases, which protect the blocks of a queued request from eviction.

A lease ends when the request is loaded, its prefetch is withdrawn, its process dies or its time runs out. The stored
format calls leases "pins": the table `pins` lists them, and the column `blocks.pins` counts each block's.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvconnector.local.blocks import Entry
from kvconnector.local.dram.owners import Owner
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged, Transaction

SCHEMA = """
CREATE TABLE pins (
    id INTEGER NOT NULL,
    request INTEGER NOT NULL,
    owner INTEGER NOT NULL,
    since INTEGER NOT NULL,
    until INTEGER NOT NULL,
    entries TEXT NOT NULL
);
CREATE INDEX pinned_blocks ON blocks (slot) WHERE pins > 0;
"""


_MATCHES_ENTRIES = (
    "position IN (SELECT position FROM json_each(:entries) AS item CROSS JOIN blocks "
    f"ON position = {tables.column(0)} AND generation = {tables.column(2)})"
)


@dataclass(frozen=True)
class Lease:
    """One prefetch's lease. `request` is the `Access.request_id` of the load that will end it.

    `until` is in milliseconds of the wall clock, which is the only clock that all processes share.
    """

    id: int
    request: int
    until: int


class Budget(NamedTuple):
    """The bytes that leased blocks may take in total, and how many of those are free."""

    total: int
    free: int


def now() -> int:
    """Return the time on the clock of leases, in milliseconds."""
    return time.time_ns() // 1_000_000


def leased_bytes(txn: Transaction, besides: Sequence[Entry]) -> int:
    """Return the bytes that leased blocks take, not counting those in `besides`."""
    total = "SELECT total(slot) FROM blocks WHERE pins > 0"
    return int(txn.run(f"SELECT ({total}) - ({total} AND {_MATCHES_ENTRIES})", entries=list(besides)))


def add(txn: Transaction, lease: Lease, owner: Owner, entries: Sequence[Entry]) -> None:
    """Record that `lease`, which belongs to `owner`, protects those of `entries` that are still stored."""
    txn.run(f"UPDATE blocks SET pins = pins + 1 WHERE {_MATCHES_ENTRIES}", entries=list(entries))
    txn.run(
        "INSERT INTO pins VALUES (:id, :request, :owner, :since, :until, :entries)",
        id=lease.id,
        request=lease.request,
        owner=owner.id,
        since=now(),
        until=lease.until,
        entries=list(entries),
    )


def release_ended(txn: Transaction, owner: Owner, withdrawn: Sequence[int], loaded: Sequence[tuple[int, int]]) -> None:
    """Release the leases that have expired, whose process has died, or whose ids are in `withdrawn`.

    `loaded` has the request id and the end time of recent loads. Each load releases one lease of its request that began
    before the load ended. Raises `Damaged` if a lease's row is invalid.
    """
    rows = txn.numbers("rowid, id, request, owner, since, until", "SELECT rowid, * FROM pins")
    dead = {other for other in {lease[3] for lease in rows} if other != owner.id and not owner.is_alive(other)}
    moment, over, waiting = now(), set(withdrawn), list(loaded)
    for _, number, request, holder, since, until in rows:
        if holder in dead or not since <= moment <= until:
            over.add(number)
        elif number not in over and (loads := [load for load in waiting if load[0] == request and load[1] >= since]):
            waiting.remove(loads[0])
            over.add(number)
    for row in (lease[0] for lease in rows if lease[1] in over):
        entries = txn.run("SELECT entries FROM pins WHERE rowid = :row", row=row)
        if not isinstance(entries, str) or not isinstance(json.loads(entries), list):
            raise Damaged("the index holds an impossible lease")
        txn.run(f"UPDATE blocks SET pins = max(0, pins - 1) WHERE {_MATCHES_ENTRIES}", entries=entries)
        txn.run("DELETE FROM pins WHERE rowid = :row", row=row)
