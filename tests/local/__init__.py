"""Helpers that the tests of the `local` backend share."""

import sqlite3
from contextlib import closing

SLOT = 4 * 4096  # one block of the default Engine


def files(folder, pattern="*"):
    return sorted(path for path in folder.rglob(pattern) if path.is_file())


def query(folder, sql):
    (path,) = files(folder, "index.db")
    with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as index:
        return index.execute(sql).fetchall()


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 0x40]))


def check_arena(folder):
    """Blocks, holes and reservations must tile the arena exactly. Returns its size."""
    tables = " UNION ALL ".join(f"SELECT position, slot FROM {name}" for name in ("blocks", "holes", "reservations"))
    end = 0
    for position, slot in sorted(query(folder, tables)):
        assert position == end
        end += slot
    assert end == files(folder, "arena")[0].stat().st_size
    return end
