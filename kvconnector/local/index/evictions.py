"""Keeps a tier's totals of evicted blocks by age in its index, where every process adds to them and reads them."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.tables import column
from kvconnector.telemetry.occupancy import AGE_BOUNDS, Evictions

_UNKNOWN, _OLDER = -1, len(AGE_BOUNDS)
_ADD = (
    f"INSERT INTO evictions SELECT {', '.join(map(column, range(4)))} FROM json_each(:rows) AS item WHERE true "
    "ON CONFLICT (bucket) DO UPDATE SET "
    "blocks = blocks + excluded.blocks, bytes = bytes + excluded.bytes, seconds = seconds + excluded.seconds"
)


class Evicted(NamedTuple):
    """Some blocks of one age, in seconds. None stands for an unknown age."""

    age: int | None
    blocks: int
    bytes: int


def count(txn: Transaction, evicted: Iterable[Evicted]) -> None:
    rows: dict[int, list[int]] = {}
    for age, blocks, size in evicted:
        bucket = _UNKNOWN if age is None else bisect_left(AGE_BOUNDS, age)
        row = rows.setdefault(bucket, [bucket, 0, 0, 0])
        row[1] += blocks
        row[2] += size
        row[3] += blocks * max(0, age or 0)  # the clock may have been set back
    txn.run(_ADD, rows=list(rows.values()))


def count_segment(txn: Transaction, start: int, end: int, age: int | None) -> None:
    """Count the disk's blocks from the serial number `start` up to `end`, which are about to be evicted."""
    sums = "SELECT sum(count) AS blocks, sum(count * slot) AS bytes FROM runs WHERE serial >= :start AND serial < :end"
    found = txn.numbers("blocks, bytes", f"SELECT * FROM ({sums}) WHERE blocks", start=start, end=end)
    count(txn, [Evicted(age, *row) for row in found])


def totals(txn: Transaction) -> Evictions:
    rows = txn.numbers("bucket, blocks, bytes, seconds", "SELECT * FROM evictions")
    if not all(_UNKNOWN <= bucket <= _OLDER and min(sums) >= 0 for bucket, *sums in rows):
        raise Damaged("the index holds an impossible count of evictions")
    by_bucket = {row[0]: row[1] for row in rows}
    blocks, size, seconds = (sum(row[at] for row in rows) for at in (1, 2, 3))
    return Evictions(blocks, size, [by_bucket.get(bucket, 0) for bucket in range(_OLDER + 1)], seconds)
