"""Pins: spare a queued request's blocks from eviction, until it loads them, withdraws, dies or runs out of time."""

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
    """One prefetch's claim. `until` is in milliseconds of the wall clock, the only one that all processes share."""

    id: int
    request: int
    until: int


class Budget(NamedTuple):
    """The bytes that pins may take, and what is left of them."""

    total: int
    free: int


def now() -> int:
    return time.time_ns() // 1_000_000


def leased_bytes(txn: Transaction, besides: Sequence[Entry]) -> int:
    """Return the space of the pinned blocks that are not among `besides`."""
    total = "SELECT total(slot) FROM blocks WHERE pins > 0"
    return int(txn.run(f"SELECT ({total}) - ({total} AND {_MATCHES_ENTRIES})", entries=list(besides)))


def add(txn: Transaction, lease: Lease, owner: Owner, entries: Sequence[Entry]) -> None:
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
    """End the pins that were withdrawn, have run out or lost their process, and one for each request loaded since."""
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
