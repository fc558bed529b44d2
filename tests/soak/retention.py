"""Judges whether a loaded block should have expired or been erased, and whether the quotas hold.

Each saved block begins with its save's number. The times are bounds that hold however long a process is paused.
"""

import random
import sqlite3
import time
from contextlib import closing, contextmanager, suppress

import numpy as np

MAX_AGE, QUOTA, SALT_QUOTA = 1.5, 4 << 20, 1 << 20
SALT = "tenant"
_SAVES = 1 << 18
_SAVE = np.dtype([("number", "i8"), ("begun_by", "f8")])


def settings(folder):
    (folder / "keys").write_text("5e" * 32)
    return {"max_age": MAX_AGE, "quota": QUOTA, "salt_quota": SALT_QUOTA, "encryption_key_file": folder / "keys"}


class Retention:
    """One process's view of the times that all share."""

    def __init__(self, folder, namespace):
        def shared(name, dtype, shape):
            return np.asarray(np.memmap(path := folder / name, dtype, "r+" if path.exists() else "w+", shape=shape))

        self._saves = shared("saves", _SAVE, _SAVES)
        self._erased = shared("erasures", "f8", (2, 2))["ab".index(namespace)]  # all of it, and the salt

    def stamp(self, memory, ids):
        """Put a new number in the blocks that are about to be saved, and return it."""
        number = random.SystemRandom().getrandbits(62)
        memory[0, ids, :8] = np.array([number]).view(np.uint8)
        return number

    def note_begun(self, number):
        row = self._saves[number % _SAVES]
        row["number"], row["begun_by"] = 0, time.time()
        row["number"] = number

    @contextmanager
    def erasing(self, is_of_the_salt):
        """Enclose an erasure. It counts unless it raises."""
        began = time.time()
        yield
        self._erased[int(is_of_the_salt)] = began

    def limits(self, salt):
        """Return the times before which no block may date, for a load that has yet to begin."""
        return {"expired": time.time() - MAX_AGE, "erased": self._erased[: 1 + (salt == SALT)].max()}

    def judge(self, blocks, limits):
        """Yield a finding for each limit that one of the loaded `blocks` breaks."""
        numbers = np.ascontiguousarray(blocks[0, :, :8]).view("i8")[:, 0]
        saves = self._saves[numbers % _SAVES]
        times = saves["begun_by"][saves["number"] == numbers]
        for name, limit in limits.items():
            if late := np.count_nonzero(times < limit):
                yield f"{name}: {late} blocks were loaded from a save {limit - times.min():.3f} s before the limit"


def over_quota(mount):
    """Yield a finding for each quota that the tier's index exceeds."""
    query = "SELECT namespace, length(salt), sum(count * slot) FROM runs JOIN tenants ON id = tenant "
    query += "WHERE slot < 1 << 20 GROUP BY tenant"  # the warm-up's block is outside the quotas
    for path in mount.glob("store/*/v*-*/index.db"):
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"file:{path}?mode=ro", 0, uri=True)) as index:
            rows = index.execute(query).fetchall()
            for namespace, salt_bytes, size in rows:
                if salt_bytes > 1 and size > SALT_QUOTA:
                    yield f"over the quota: a salt took {size:,} bytes of {mount.name}"
                if (whole := sum(row[2] for row in rows if row[0] == namespace)) > QUOTA:
                    yield f"over the quota: a namespace took {whole:,} bytes of {mount.name}"
