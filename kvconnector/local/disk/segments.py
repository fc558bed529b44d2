"""Keeps the disk tier's segment files in step with the index's list of them."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from kvconnector.base.private_folder import open_private
from kvconnector.local import wiping
from kvconnector.local.index import evictions, runs, tables
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.run import unpack_positions

SPAN = 1 << 36
"""A block's position is its segment's id times this, plus its offset in the file."""

_NAME = re.compile(r"segment-([0-9]{8,})")
_UNTIDY = (
    f"SELECT id FROM segments WHERE size - freed > (SELECT total(count * slot) FROM runs "
    f"WHERE serial >= id * {SPAN} AND serial < (id + 1) * {SPAN})"
)


class Files:
    """The segment files in `store`."""

    def __init__(self, store: Path) -> None:
        self._store = store

    def listed(self) -> list[int]:
        return [int(match[1]) for name in os.listdir(self._store) if (match := _NAME.fullmatch(name))]

    def path(self, segment: int) -> Path:
        return self._store / f"segment-{segment:08d}"

    def size(self, segment: int) -> int:
        try:
            return self.path(segment).stat().st_size
        except FileNotFoundError:
            return 0

    def seconds_since_written(self, segment: int) -> int | None:
        try:
            return int(time.time() - self.path(segment).stat().st_mtime)
        except FileNotFoundError:
            return None

    @contextmanager
    def opened(self, segment: int, flags: int) -> Iterator[int]:
        descriptor = open_private(self.path(segment), flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def is_punched(self, position: int, size: int) -> bool:
        """Say whether a writer has dropped these bytes, which it does before it commits."""
        segment, offset = divmod(position, SPAN)
        try:
            with self.opened(segment, os.O_RDONLY) as descriptor:
                hole = os.lseek(descriptor, offset, os.SEEK_HOLE)
                return hole < min(offset + size, os.fstat(descriptor).st_size)
        except OSError:
            return False


class Segments:
    """The segments during one write transaction. Raises `Damaged` if the index's list is invalid."""

    def __init__(self, txn: Transaction, files: Files) -> None:
        self._txn, self.files = txn, files
        rows = txn.numbers("id, size, freed", "SELECT * FROM segments")
        self.sizes = {segment: size for segment, size, _ in rows}
        self._freed = {segment: freed for segment, _, freed in rows if freed}  # the bytes that have been punched
        if self.newest >= (1 << 62) // SPAN or max(self.sizes, default=0) != self.newest:
            raise Damaged("the index has lost track of the segments")
        if not all(segment > 0 and 0 <= freed <= size < SPAN for segment, size, freed in rows):
            raise Damaged("the index holds an impossible segment")

    @property
    def newest(self) -> int:
        return tables.counter(self._txn, "end")

    @property
    def used_bytes(self) -> int:
        return sum(self.sizes.values()) - sum(self._freed.values())

    def begin(self) -> None:
        self.resize(tables.set_counter(self._txn, "end", self.newest + 1), 0)

    def resize(self, segment: int, size: int) -> None:
        sql = "INSERT OR REPLACE INTO segments VALUES (:id, :size, :freed)"
        self._txn.run(sql, id=segment, size=size, freed=self._freed.get(segment, 0))
        self.sizes[segment] = size

    def delete(self, segment: int) -> None:
        """Evict a whole segment."""
        start, end = 0 if segment == min(self.sizes) else segment * SPAN, (segment + 1) * SPAN
        evictions.count_segment(self._txn, start, end, self.files.seconds_since_written(segment))
        self.files.path(segment).unlink(missing_ok=True)
        runs.remove_between(self._txn, start, end)
        self._txn.run("DELETE FROM segments WHERE id = :id", id=segment)
        del self.sizes[segment]
        self._freed.pop(segment, None)
        if segment == self.newest:
            self.begin()

    def untidy(self) -> list[int]:
        """Return the segments that still hold the bytes of a block that has been removed, or written again."""
        return [segment for (segment,) in self._txn.numbers("id", _UNTIDY)]

    def is_tidy(self, segment: int) -> bool:
        return not self._txn.run(f"{_UNTIDY} AND id = :id", id=segment)

    def tidy(self, segment: int, *, durably: bool = False) -> bool:
        """Destroy all of a segment but its stored blocks. Returns False if the file system gave no room back."""
        if segment not in self.sizes:
            return True
        query = f"SELECT * FROM runs WHERE {runs.BETWEEN}"
        if not (kept := runs.select(self._txn, query, start=segment * SPAN, end=(segment + 1) * SPAN)):
            self.delete(segment)
            return True
        starts = np.concatenate([unpack_positions(run.positions) for run in kept]) - segment * SPAN
        slots, order = np.repeat([run.slot for run in kept], [run.length for run in kept]), starts.argsort()
        gaps = np.array([np.append(0, (starts + slots)[order]), np.append(starts[order], self.sizes[segment])]).T
        gaps = gaps[gaps[:, 1] > gaps[:, 0]]
        is_freed = True
        with suppress(FileNotFoundError), self.files.opened(segment, os.O_WRONLY) as descriptor:
            seen = os.fstat(descriptor)
            is_freed = wiping.punch(descriptor, [(start, end - start) for start, end in gaps.tolist()])
            with suppress(PermissionError):  # the time gives the age of evicted blocks, and only the owner may set it
                os.utime(descriptor, ns=(seen.st_atime_ns, seen.st_mtime_ns))
            if durably:
                os.fsync(descriptor)
        if is_freed:
            self._freed[segment] = max(0, self.sizes[segment] - int(slots.sum()))
            self.resize(segment, self.sizes[segment])
        return is_freed

    def repair_tail(self) -> None:
        """Delete what a killed append left behind. If the newest segment was truncated, begin a new one."""
        newest, path = self.newest, self.files.path
        unrecorded = newest + 1
        while path(unrecorded).exists():
            unrecorded += 1
        for segment in range(unrecorded - 1, newest, -1):
            path(segment).unlink(missing_ok=True)
        size, recorded = self.files.size(newest), self.sizes.get(newest, 0)
        if size > recorded:
            os.truncate(path(newest), recorded)
        elif size < recorded:
            self.begin()

    def reconcile_with_files(self) -> None:
        """Delete the segment files that the index does not list, and correct the sizes that it has too small.

        This keeps the store within its capacity after the index was damaged or lost its last transactions.
        """
        for segment in self.files.listed():
            if segment not in self.sizes:
                self.files.path(segment).unlink(missing_ok=True)
            elif (size := self.files.size(segment)) > self.sizes[segment]:
                self.resize(segment, size)
