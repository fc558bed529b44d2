"""Reads an index of format 1, which has a row for each block, and converts it to format 2. No block is moved."""

import errno
import math
import shutil
import sqlite3
import struct
import time
import zlib
from pathlib import Path

from kvconnector.keys import salts
from kvconnector.local.blocks import SECTION_BLOCKS, Clock, within
from kvconnector.local.index import tables, tenants
from kvconnector.local.index.database import Database, Transaction
from kvconnector.local.tenant import NOBODY, Tenant
from kvconnector.telemetry.logs import logger, printable

SERIALS_PER_TICK = 1 << 17
"""In DRAM, the blocks that one write stores get their serial numbers from its tick times this."""

_BATCH_BLOCKS = (256, 16384)  # the least and the most
_LOG_BYTES = 32 << 10  # what one block may add to the write-ahead log, as its rows lie on pages of their own
_PATIENCE_SECONDS = 10.0  # a conversion that makes no progress for this long is given up, until the next call
_STATE = "SELECT min(name) FROM sqlite_master WHERE name IN ('blocks', 'old_blocks')"
_advanced_at = -math.inf
# Each block becomes a run of one, with its position as its serial number. Leases are not kept, and its salt and
# age are unknown.
_AS_RUNS = (
    "SELECT position AS serial, 1 AS count, slot, scope, "
    "CASE WHEN (SELECT windowed FROM scopes WHERE id = scope) THEN 1 ELSE -1 END AS step, "
    "depth, rank, used, 0 AS leases, 0 AS holds, dirty, {tenant} AS tenant, 0 AS born, 0 AS pinned, "
    "position AS low, position AS high, "
    f"crc32(packed('<q', position)) AS seal, key, CASE WHEN depth % {SECTION_BLOCKS} THEN scope END AS section, "
    "parent, packed('<q', position) AS positions, packed('<I', crc) AS crcs, key AS keys"
)


def read_as_runs(connection: sqlite3.Connection) -> None:
    """Let `connection` query an index of format 1 as if it were of format 2, without changing it."""
    _add_functions(connection)
    connection.execute(f"CREATE TEMP VIEW runs AS {_AS_RUNS.format(tenant=0)} FROM blocks")
    connection.execute("CREATE TEMP TABLE tenants (id, namespace, salt, namespace_quota, own_quota, max_age)")


def convert(database: Database, store: Path, remaining: Clock) -> None:
    """Convert the index of `store`, unless that has been done. This takes as long as it keeps making progress.

    It works in batches, so that it fits on a file system that is nearly full. Every process that opens the store takes
    part, and none uses it before the last batch.
    """
    global _advanced_at
    with database.reading(remaining) as txn:
        if not txn.run(_STATE):
            return
    logger.info("converting the index in %s from format 1, which is done once", printable(store.parent))
    seen, _advanced_at = None, time.monotonic()
    while True:
        try:
            count = min(max(shutil.disk_usage(store).free // _LOG_BYTES, _BATCH_BLOCKS[0]), _BATCH_BLOCKS[1])
            with database.writing(within(_PATIENCE_SECONDS)) as txn:
                if not _advance(txn, store.parent.name, count):
                    return
        except TimeoutError:
            with database.reading(within(_PATIENCE_SECONDS)) as txn:
                before, seen = seen, txn.run("SELECT max(rowid) FROM runs") if txn.run(_STATE) != "blocks" else None
            if seen == before and not is_advancing():
                raise TimeoutError("another process has stopped while converting the index") from None
            if seen == before:
                continue
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            advice = f"free some, and it goes on; or delete {str(store.parent)!r} to start empty"
            raise OSError(errno.ENOSPC, f"no space is left for converting the index: {advice}") from None
        _advanced_at = time.monotonic()


def is_advancing() -> bool:
    """Say whether a conversion that this process takes part in has made progress lately."""
    return time.monotonic() - _advanced_at < _PATIENCE_SECONDS


def _advance(txn: Transaction, tier: str, count: int) -> bool:
    """Do the next step, which converts up to `count` blocks. Returns False if none was left."""
    if (state := txn.run(_STATE)) is None:
        return False
    _add_functions(txn.connection)
    last = "SELECT max(position) FROM (SELECT position FROM old_blocks ORDER BY position LIMIT :count)"
    if state == "blocks":
        _add_tables(txn, tier)
    elif (until := txn.run(last, count=count)) is None:
        txn.run("DROP TABLE old_blocks")
    else:
        owners = {scope: Tenant.named(name, salts.UNKNOWN) for scope, name in tables.namespaces(txn).items()}
        for tenant in set(owners.values()):
            tenants.record(txn, tenant, is_active=False)
        txn.connection.create_function("tenant_of", 1, lambda scope: owners.get(scope, NOBODY).id)
        rows = _AS_RUNS.format(tenant="tenant_of(scope)")
        txn.run(f"INSERT INTO runs {rows} FROM old_blocks WHERE position <= :until", until=until)
        txn.run("DELETE FROM old_blocks WHERE position <= :until", until=until)
    return True


def _add_tables(txn: Transaction, tier: str) -> None:
    txn.run("ALTER TABLE blocks RENAME TO old_blocks")  # from here on, every query of the old release fails
    if tier == "dram":
        txn.run("DROP TABLE pins")
        txn.run("DELETE FROM marks")  # they have fewer fields, and the policy soon learns again
        txn.run("ALTER TABLE reservations RENAME TO old_reservations")
    for statement in tables.SINCE_FORMAT_2[tier].split(";\n")[:-1]:
        txn.run(statement)
    if tier == "dram":
        # A writer of the old release may still be filling its slots. They are freed when it has ended.
        reserved = "SELECT -1 - position, owner, slot, packed('<q', position), 0, 0 FROM old_reservations"
        txn.run(f"INSERT INTO reservations {reserved}")
        txn.run("DROP TABLE old_reservations")
        past_the_old = tables.counter(txn, "end") // SERIALS_PER_TICK + 1
        tables.set_counter(txn, "tick", tables.counter(txn, "tick") + past_the_old)


def _add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("packed", 2, struct.pack)
    connection.create_function("crc32", 1, zlib.crc32)
