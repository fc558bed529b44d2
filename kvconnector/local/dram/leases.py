"""Keeps leases, which protect blocks from eviction until the request that needs them has been loaded.

A prefetch's lease also ends when the prefetch is withdrawn, its process dies or its time runs out. An awaited save's
lease is called a hold. It has no owner, because the prefill instance may end before the decode instance loads.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvconnector.local.dram.owners import Owner
from kvconnector.local.entries import among, spans
from kvconnector.local.index import runs
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.memory.kernel import Int64s

NO_OWNER = 0
_AMONG = "IN (SELECT value FROM json_each(:values))"


@dataclass(frozen=True)
class Lease:
    """One lease. `request` is the `Access.request_id` of the load that will end it.

    `until` is in milliseconds of the wall clock, which is the only clock that all processes share. A hold's `reach` is
    the depth at which its save ended, by which the next chunk of the same prefill recognises it.
    """

    id: int
    request: int
    until: int
    reach: int = 0


class Budget(NamedTuple):
    """The bytes that prefetches may lease in total, and how many of those are free."""

    total: int
    free: int


class Loaded(NamedTuple):
    """A recent load: its `Access.request_id`, the time at which it ended, and the depth up to which it asked."""

    request: int
    ended: int
    reach: int


def now() -> int:
    """Return the time on the clock of leases, in milliseconds."""
    return time.time_ns() // 1_000_000


def leased_bytes(txn: Transaction, besides: Int64s, slot: int) -> int:
    """Return the bytes that prefetches have leased, not counting the blocks of `slot` bytes with serials `besides`."""
    if not (total := int(txn.run("SELECT total(slot * count) FROM runs WHERE leases > 0"))):
        return 0
    leased = runs.serials_of(txn, f"{runs.OVERLAPPING} AND leases > 0", spans=spans(besides))
    return total - slot * int(among(besides, leased).sum())


def add(txn: Transaction, lease: Lease, owner: int, serials: Int64s) -> None:
    """Record that `lease`, which belongs to `owner`, protects those of the blocks `serials` that are still stored."""
    chosen, counter = spans(np.sort(serials)), _counter(owner)
    runs.update(txn, chosen, f"{counter} = {counter} + 1")
    txn.run(
        "INSERT INTO leases VALUES (:id, :request, :owner, :since, :until, :reach, :serials)",
        **vars(lease),
        owner=owner,
        since=now(),
        serials=chosen,
    )


def hold_reaching(txn: Transaction, request: int, reach: int) -> int | None:
    """Return the id of a hold for `request` whose save ended at the depth `reach`."""
    query = f"SELECT id FROM leases WHERE owner = {NO_OWNER} AND request = :request AND reach = :reach LIMIT 1"
    return next((number for (number,) in txn.numbers("id", query, request=request, reach=reach)), None)


def break_oldest_hold(txn: Transaction, besides: int | None) -> bool:
    """Release the oldest hold but `besides`, and say whether there was one."""
    query = f"SELECT id FROM leases WHERE owner = {NO_OWNER} AND id IS NOT :besides ORDER BY rowid LIMIT 1"
    release(txn, oldest := [number for (number,) in txn.numbers("id", query, besides=besides)])
    return bool(oldest)


def release_ended(txn: Transaction, owner: Owner, withdrawn: Sequence[int], loaded: Sequence[Loaded]) -> None:
    """Release the leases that have expired, whose process has died, or whose ids are in `withdrawn`.

    Each of `loaded` releases one prefetch's lease and one hold of its request, if they began before it ended. It must
    also have reached the hold's end, but for the last block, which an engine computes to get the prompt's logits.
    """
    query = "SELECT owner, min(until) < :now OR max(since) > :now AS lapsed FROM leases GROUP BY owner"
    if not (holders := txn.numbers("owner, lapsed", query, now=now())):
        return
    dead = [other for other, _ in holders if other not in (NO_OWNER, owner.id) and not owner.is_alive(other)]
    over = set(withdrawn)
    if dead or any(lapsed for _, lapsed in holders):
        query = f"SELECT id FROM leases WHERE owner {_AMONG} OR until < :now OR since > :now"
        over.update(number for (number,) in txn.numbers("id", query, values=dead, now=now()))
    if loaded:
        waiting = {is_hold: list(loaded) for is_hold in (False, True)}
        query, requests = f"SELECT rowid, * FROM leases WHERE request {_AMONG}", [load.request for load in loaded]
        for _, number, request, holder, since, reach in txn.numbers(
            "rowid, id, request, owner, since, reach", query, values=requests
        ):
            loads = waiting[holder == NO_OWNER]
            ending = [
                load for load in loads if load.request == request and load.ended >= since and load.reach >= reach - 1
            ]
            if ending and number not in over:
                loads.remove(ending[0])
                over.add(number)
    release(txn, list(over))


def release(txn: Transaction, ids: list[int]) -> None:
    """Release the leases with these `ids`. Raises `Damaged` if the row of one is invalid."""
    if not ids:
        return
    query = f"SELECT owner, CAST(serials AS TEXT) AS serials FROM leases WHERE id {_AMONG}"
    for owner, serials in txn.rows("owner, serials", query, values=ids):
        chosen, counter = json.loads(serials), _counter(owner)
        if not (isinstance(chosen, list) and all(isinstance(span, list) and len(span) == 2 for span in chosen)):
            raise Damaged("the index holds an impossible lease")
        # Runs were split at the ends of these spans when the lease began, and a leased run is never joined to another.
        these = f"SELECT serial FROM json_each(:spans) AS item CROSS JOIN runs ON {runs.IN_SPAN}"
        txn.run(f"UPDATE runs SET {counter} = max(0, {counter} - 1) WHERE serial IN ({these})", spans=serials)
    txn.run(f"DELETE FROM leases WHERE id {_AMONG}", values=ids)


def _counter(owner: int) -> str:
    return "holds" if owner == NO_OWNER else "leases"
