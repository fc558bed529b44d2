"""Helpers that the tests of the `local` backend share."""

import sqlite3
import struct
from contextlib import closing

SLOT = 4 * 4096  # one block of the default Engine
_EXTENTS = ("blocks", "holes", "released")


def files(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


def query(folder, sql):
    """Run `sql` on a tier's index, in which the view `blocks` has a row for each block of each run."""
    (path,) = files(folder, "index.db")
    with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as index:
        index.create_function("nth", 2, lambda packed, n: struct.unpack_from("<q", packed, 8 * n)[0])
        index.execute(
            "CREATE TEMP VIEW blocks AS SELECT nth(positions, n.value) AS position, depth + n.value AS depth, slot, "
            f"rank, leases, holds, dirty FROM runs JOIN json_each('{list(range(64))}') AS n ON n.value < count"
        )
        return index.execute(sql).fetchall()


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 0x40]))


def check_arena(folder):
    """Blocks, free space and reservations must tile the arena exactly. Returns its size."""
    extents = query(folder, " UNION ALL ".join(f"SELECT position, slot FROM {name}" for name in _EXTENTS))
    for positions, slot in query(folder, "SELECT positions, slot FROM reservations"):
        extents += [(position, slot) for (position,) in struct.iter_unpack("<q", positions)]
    end = 0
    for position, slot in sorted(extents):
        assert position == end
        end += slot
    assert end == files(folder, "arena")[0].stat().st_size
    return end
