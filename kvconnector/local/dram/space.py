"""Tracks the parts of the DRAM arena that hold no block.

Holes are free, and reserved slots are being written. Released space is free too, but has no memory behind it.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvconnector.local.dram.arena import Arena
from kvconnector.local.entries import spans
from kvconnector.local.index import runs, tables, tenants
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.run import POSITION, Run, unpack_positions
from kvconnector.local.index.tables import column
from kvconnector.local.tenant import Tenant
from kvconnector.memory.kernel import Int64s

_MOST_EXTENTS = 1024
# Of the runs of one block, only the last that begins by `:start` can reach past it. A longer run is scattered.
_NEAR = (
    "SELECT * FROM runs WHERE count = 1 AND high < :end "
    "AND high >= coalesce((SELECT max(high) FROM runs WHERE count = 1 AND high <= :start), 0) UNION ALL "
    "SELECT * FROM runs WHERE count > 1 AND high > :start - (1 << 30) AND low < :end AND high + slot > :start "
    "LIMIT :most"
)


def overlapping(txn: Transaction, start: int, end: int, most: int = -1) -> Iterator[tuple[Run, Int64s]]:
    """Yield each run, up to about `most`, with blocks at least partly between two positions, and their indices."""
    for run in runs.select(txn, _NEAR, start=start, end=end, most=most):
        positions = unpack_positions(run.positions)
        if len(inside := ((positions < end) & (positions + run.slot > start)).nonzero()[0]):
            yield run, inside


def take(txn: Transaction, slot: int, count: int) -> list[int]:
    """Take up to `count` slots of `slot` bytes from the smallest holes that fit one, and return their positions."""
    query = "SELECT * FROM holes WHERE slot >= :slot ORDER BY slot LIMIT :count"
    taken: list[int] = []
    used, rests = [], []
    for size, position in txn.numbers("slot, position", query, slot=slot, count=count):
        if not (fit := min(size // slot, count - len(taken))):
            break
        taken += range(position, position + fit * slot, slot)
        used.append(position)
        rests.append((position + fit * slot, size - fit * slot))
    _replace(txn, used, rests)
    return taken


def free(txn: Transaction, extents: Iterable[Sequence[int]], table: str = "holes") -> None:
    """Turn `(position, size)` extents into holes, merged with adjacent holes. Raises `Damaged` if any overlap."""
    if not (freed := _merged(extents)):
        return
    start, end = column(0), f"{column(0)} + {column(1)}"
    neighbours = txn.numbers(
        "position, slot",
        f"SELECT DISTINCT position, slot FROM json_each(:freed) AS item CROSS JOIN {table} "
        f"ON position IN ({end}, (SELECT max(position) FROM {table} WHERE position < {start}))",
        freed=freed,
    )
    _replace(txn, [position for position, _ in neighbours], _merged([*freed, *neighbours]), table)


def release(txn: Transaction, extents: Sequence[Sequence[int]]) -> None:
    """Record that `(position, size)` extents, which are in no table, have been punched."""
    free(txn, extents, "released")
    tables.set_counter(txn, "released", tables.counter(txn, "released") + sum(size for _, size in extents))


def take_first(txn: Transaction, table: str, start: int, most_bytes: int) -> list[tuple[int, int]]:
    """Take up to `most_bytes` from the `holes` or the `released` space at `start` or later, and return the extents."""
    query = f"SELECT * FROM {table} WHERE position >= :start ORDER BY position LIMIT {_MOST_EXTENTS}"
    taken, rests = [], []
    for position, size in txn.numbers("position, slot", query, start=start):
        if position < 0 or size <= 0:
            raise Damaged("the index holds impossible free space")
        if most_bytes > 0:
            taken.append((position, part := min(size, most_bytes)))
            rests.append((position + part, size - part))
            most_bytes -= part
    _replace(txn, [position for position, _ in taken], rests, table)
    if table == "released":
        _count_released(txn)
    return taken


def cut(txn: Transaction, end: int) -> None:
    """Remove the free space at and after the position `end`."""
    for table in ("holes", "released"):
        txn.run(f"DELETE FROM {table} WHERE position >= :end", end=end)
        txn.run(
            f"UPDATE {table} SET slot = :end - position "
            f"WHERE position = (SELECT max(position) FROM {table}) AND position + slot > :end",
            end=end,
        )
    _count_released(txn)


def free_runs(txn: Transaction, removed: Sequence[Run]) -> None:
    """Turn the slots of runs that have been removed into holes."""
    for slot in {run.slot for run in removed}:
        free_slots(txn, unpack_positions(b"".join(run.positions for run in removed if run.slot == slot)), slot)


def zero_limited(
    txn: Transaction, arena: Arena, removed: Sequence[Run], taken: Sequence[int] = (), slot: int = 0
) -> None:
    """Overwrite the removed blocks that have an age limit, as expiry will not find them in free space.

    The slots of `slot` bytes that are `taken` are left, since they are about to be written.
    """
    reused, has_limit = set(taken if removed else ()), functools.cache(lambda each: tenants.read(txn, each).max_age)
    for run in removed:
        left = set(unpack_positions(run.positions).tolist()) - (reused if run.slot == slot else set())
        if left and has_limit(run.tenant):
            arena.zero(extents_of(np.array(list(left)), run.slot))


def free_slots(txn: Transaction, positions: Int64s, slot: int) -> None:
    free(txn, extents_of(positions, slot))


def extents_of(positions: Int64s, slot: int) -> list[tuple[int, int]]:
    return [(start, end - start) for start, end in spans(np.sort(positions), slot)]


def reserve(txn: Transaction, number: int, owner: int, positions: Int64s, slot: int, tenant: Tenant) -> None:
    """Record that `owner` is writing to the slots at `positions`, as the reservation `number`."""
    sql = "INSERT INTO reservations VALUES (:id, :owner, :slot, :positions, :tenant, :namespace)"
    packed = positions.astype(POSITION).tobytes()
    txn.run(sql, id=number, owner=owner, slot=slot, positions=packed, tenant=tenant.id, namespace=tenant.namespace)


def redeem(txn: Transaction, number: int, owner: int) -> bool:
    """End a reservation whose slots are about to be used. Returns False if it was cancelled."""
    return bool(txn.changes("DELETE FROM reservations WHERE id = :id AND owner = :owner", id=number, owner=owner))


def cancel(
    txn: Transaction, arena: Arena, owner: int, numbers: Sequence[int] | None = None, *, is_spoiled: bool = False
) -> None:
    """Free the slots of the reservations `numbers` of `owner`, or of all of them.

    Those that an erasure has spoiled are punched, as their writer may have gone on to fill them with erased blocks.
    """
    these = "owner = :owner" + ("" if numbers is None else " AND id IN (SELECT value FROM json_each(:numbers))")
    spoiled = 1 << 62 if is_spoiled else tables.counter(txn, "spoiled") or -1 << 62
    chosen = {"owner": owner, "numbers": list(numbers or ()), "spoiled": spoiled}
    for slot, positions in reserved(txn, f"{these} AND id > :spoiled", **chosen):
        free_slots(txn, positions, slot)
    for slot, positions in reserved(txn, f"{these} AND id <= :spoiled", **chosen):
        arena.punch(extents := extents_of(positions, slot))
        release(txn, extents)
    txn.run(f"DELETE FROM reservations WHERE {these}", owner=owner, numbers=list(numbers or ()))


def is_reserved(txn: Transaction, start: int, end: int) -> bool:
    return any(((positions < end) & (positions + slot > start)).any() for slot, positions in reserved(txn, "true"))


def end_of_use(txn: Transaction) -> int:
    """Return the position after the last slot that holds a block or is reserved."""
    ends = [int(positions.max(initial=0)) + slot for slot, positions in reserved(txn, "true")]
    ((stored,),) = txn.numbers("last", "SELECT coalesce(max(high + slot), 0) AS last FROM runs")
    return max([stored, *ends])


def reserved(txn: Transaction, condition: str, **parameters: object) -> Iterator[tuple[int, Int64s]]:
    """Yield the size of a slot and the positions of each reservation that meets the SQL `condition`."""
    query = f"SELECT * FROM reservations WHERE {condition}"
    for slot, positions in txn.rows("slot, hex(positions)", query, **parameters):
        if type(slot) is not int or not 0 < slot < 1 << 32:
            raise Damaged("the index holds an impossible reservation")
        yield slot, unpack_positions(bytes.fromhex(positions))


def _count_released(txn: Transaction) -> None:
    tables.set_counter(txn, "released", max(0, int(txn.run("SELECT total(slot) FROM released"))))


def _merged(extents: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for position, size in sorted(map(tuple, extents)):
        gap = position - sum(merged[-1]) if merged else 1
        if gap < 0 or position < 0 or size <= 0:
            raise Damaged("the index gives one space to two blocks")
        if gap:
            merged.append((position, size))
        else:
            merged[-1] = (merged[-1][0], merged[-1][1] + size)
    return merged


def _replace(txn: Transaction, old: list[int], new: list[tuple[int, int]], table: str = "holes") -> None:
    if old:
        txn.run(f"DELETE FROM {table} WHERE position IN (SELECT value FROM json_each(:at))", at=old)
    if new := [hole for hole in new if hole[1]]:
        txn.run(f"INSERT INTO {table} SELECT {column(0)}, {column(1)} FROM json_each(:holes) AS item", holes=new)
