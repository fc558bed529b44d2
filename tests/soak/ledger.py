"""What the campaign's processes share: counts and findings, kept in files so that kill -9 loses none."""

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CALLERS = 2  # threads in each worker
TIERS = ("dram", "disk", "mooncake", "objects", "files", "s3", "valkey")
ORDERS = ("fork", "clear", "reconnect")
# Each cell has one writer. `due` is when the call in flight should end, on a clock that stands while paused.
# A caller serves requests until it has `served` as many as its worker is `allowed`.
# `pooled` is the number of threads that a worker's pools have, besides one each.
_CELLS = ("calls", "saved", "refused", "due", "latest", "paused", "served", "allowed", "pooled")
_ROW = np.dtype([(name, "f8") for name in (*TIERS, *ORDERS, *_CELLS)])


@dataclass(frozen=True)
class Ledger:
    """`rows()[worker]` has a row for each caller, and a last one for the worker's main thread and its pauses."""

    folder: Path
    workers: int
    logged: bool = False

    def rows(self):
        path = self.folder / "counts"
        shape = (self.workers, CALLERS + 1)
        return np.asarray(np.memmap(path, _ROW, "r+" if path.exists() else "w+", shape=shape))

    def write(self, page, text):
        """Append to `findings`, which fail the campaign, or to `notes`, which do not."""
        descriptor = os.open(self.folder / page, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(descriptor, text.encode(errors="replace") + b"\0")
        os.close(descriptor)

    def log(self, text):
        """Append to the record of the run, which a replay must match."""
        if self.logged:
            self.write("log", text)

    @property
    def is_harmed(self):
        """Whether a stage that begins without damage has come to the faults that do some."""
        return (self.folder / "harms").exists()

    def read(self, page):
        path = self.folder / page
        return path.read_text().split("\0")[:-1] if path.exists() else []


def private_rows():
    """Rows for a process that is not counted and never paused."""
    return np.zeros(CALLERS + 1, _ROW)


def own_time(rows, clock=None):
    """A worker's clock, which leaves out the time for which it was paused."""
    while True:
        paused, now = rows[-1]["paused"], (clock or time.monotonic)()
        if rows[-1]["paused"] == paused:
            return now - paused


@contextmanager
def due_in(seconds, rows, row):
    """Record by how much the block outlasts `seconds`."""
    row["due"] = due = own_time(rows) + seconds
    try:
        yield
    finally:
        row["latest"] = max(row["latest"], own_time(rows) - due)
        row["due"] = 0
        row["calls"] += 1
