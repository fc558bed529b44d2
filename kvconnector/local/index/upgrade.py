"""Reads an index of format 1, which has a row for each block, and converts it to format 2. No block is moved."""

import sqlite3
import struct
import zlib

from kvconnector.local.blocks import SECTION_BLOCKS, Clock
from kvconnector.local.index import tables
from kvconnector.local.index.database import Database

SERIALS_PER_TICK = 1 << 17
"""In DRAM, the blocks that one write stores get their serial numbers from its tick times this."""

_BATCH = 16384
# Each block becomes a run of one, with its position as its serial number. Leases are not kept.
_AS_RUNS = (
    "SELECT position AS serial, 1 AS count, slot, scope, "
    "CASE WHEN (SELECT windowed FROM scopes WHERE id = scope) THEN 1 ELSE -1 END AS step, "
    "depth, rank, used, 0 AS leases, 0 AS holds, dirty, position AS low, position AS high, "
    f"crc32(packed('<q', position)) AS seal, key, CASE WHEN depth % {SECTION_BLOCKS} THEN scope END AS section, "
    "parent, packed('<q', position) AS positions, packed('<I', crc) AS crcs, key AS keys FROM blocks"
)


def read_as_runs(connection: sqlite3.Connection) -> None:
    """Let `connection` query an index of format 1 as if it were of format 2, without changing it."""
    _add_functions(connection)
    connection.execute(f"CREATE TEMP VIEW runs AS {_AS_RUNS}")


def convert(database: Database, tier: str, remaining: Clock) -> None:
    """Convert the index of the `dram` or `disk` tier in one transaction, unless that has been done."""
    is_old = "SELECT 1 FROM sqlite_master WHERE name = 'blocks'"
    with database.reading(remaining) as txn:
        if not txn.run(is_old):
            return
    with database.writing(remaining) as txn:
        if not txn.run(is_old):
            return
        _add_functions(txn.connection)
        if tier == "dram":
            txn.run("DROP TABLE pins")
            txn.run("ALTER TABLE reservations RENAME TO old_reservations")
        for statement in tables.SINCE_FORMAT_2[tier].split(";")[:-1]:
            txn.run(statement)
        # In batches, so that new rows reuse the pages of old ones: on disk the index counts toward the capacity.
        last = "SELECT max(position) FROM (SELECT position FROM blocks ORDER BY position LIMIT :count)"
        while (until := txn.run(last, count=_BATCH)) is not None:
            txn.run(f"INSERT INTO runs {_AS_RUNS} WHERE position <= :until", until=until)
            txn.run("DELETE FROM blocks WHERE position <= :until", until=until)
        txn.run("DROP TABLE blocks")
        if tier == "dram":
            # A writer of the old release may still be filling its slots. They are freed when it has ended.
            reserved = "SELECT -1 - position, owner, slot, packed('<q', position) FROM old_reservations"
            txn.run(f"INSERT INTO reservations {reserved}")
            txn.run("DROP TABLE old_reservations")
            past_the_old = tables.counter(txn, "end") // SERIALS_PER_TICK + 1
            tables.set_counter(txn, "tick", tables.counter(txn, "tick") + past_the_old)


def _add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("packed", 2, struct.pack)
    connection.create_function("crc32", 1, zlib.crc32)
