"""Tracks the parts of the DRAM arena that hold no block: holes, which are free, and slots that writers reserved."""

from collections.abc import Iterable, Sequence

from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.tables import column

SCHEMA = """
CREATE TABLE holes (position INTEGER PRIMARY KEY, slot INTEGER NOT NULL);
CREATE INDEX holes_by_size ON holes (slot);
CREATE TABLE reservations (position INTEGER PRIMARY KEY, slot INTEGER NOT NULL, owner INTEGER NOT NULL);
"""


def overlapping(table: str) -> str:
    """Return the query for the rows of `table` that lie at least partly between `:start` and `:end`."""
    return (
        f"SELECT * FROM {table} WHERE position < :end AND position + slot > :start "
        f"AND position >= coalesce((SELECT max(position) FROM {table} WHERE position <= :start), 0)"
    )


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


def free(txn: Transaction, extents: Iterable[Sequence[int]]) -> None:
    """Turn `(position, size)` extents into holes, merged with adjacent holes. Raises `Damaged` if any overlap."""
    if not (runs := _merged(extents)):
        return
    start, end = column(0), f"{column(0)} + {column(1)}"
    neighbours = txn.numbers(
        "position, slot",
        "SELECT DISTINCT position, slot FROM json_each(:runs) AS item CROSS JOIN holes "
        f"ON position IN ({end}, (SELECT max(position) FROM holes WHERE position < {start}))",
        runs=runs,
    )
    _replace(txn, [position for position, _ in neighbours], _merged([*runs, *neighbours]))


def cut(txn: Transaction, end: int) -> None:
    """Remove the free space at and after the position `end`."""
    txn.run("DELETE FROM holes WHERE position >= :end", end=end)
    txn.run(
        "UPDATE holes SET slot = :end - position "
        "WHERE position = (SELECT max(position) FROM holes) AND position + slot > :end",
        end=end,
    )


def reserve(txn: Transaction, positions: Sequence[int], slot: int, owner: int) -> None:
    sql = "INSERT INTO reservations SELECT value, :slot, :owner FROM json_each(:at)"
    txn.run(sql, at=list(positions), slot=slot, owner=owner)


def unreserve(txn: Transaction, owner: int, positions: Sequence[int] | None = None) -> dict[int, int]:
    """Delete the reservations of `owner` at `positions`, or all of them. Returns their sizes by position."""
    these = "" if positions is None else "AND position IN (SELECT value FROM json_each(:at))"
    where, at = f"FROM reservations WHERE owner = :owner {these}", list(positions or ())
    held = txn.mapping("position, slot", f"SELECT * {where}", owner=owner, at=at)
    txn.run(f"DELETE {where}", owner=owner, at=at)
    return held


def _merged(extents: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for position, size in sorted(map(tuple, extents)):
        gap = position - sum(runs[-1]) if runs else 1
        if gap < 0 or position < 0 or size <= 0:
            raise Damaged("the index gives one space to two blocks")
        if gap:
            runs.append((position, size))
        else:
            runs[-1] = (runs[-1][0], runs[-1][1] + size)
    return runs


def _replace(txn: Transaction, old: list[int], new: list[tuple[int, int]]) -> None:
    if old:
        txn.run("DELETE FROM holes WHERE position IN (SELECT value FROM json_each(:at))", at=old)
    if new := [hole for hole in new if hole[1]]:
        txn.run(f"INSERT INTO holes SELECT {column(0)}, {column(1)} FROM json_each(:holes) AS item", holes=new)
