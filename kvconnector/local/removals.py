"""Remembers the blocks that this process has found to be bad, until a write transaction removes them."""

import numpy as np

from kvconnector.local.entries import Entries, among
from kvconnector.memory.kernel import Int64s


class Removals:
    """A set of one tier's serial numbers. Any thread may use it, and nothing waits for a lock."""

    def __init__(self) -> None:
        self._serials: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._serials)

    def add(self, serials: Int64s) -> None:
        """Hide these blocks from this process at once, and have the next write transaction remove them."""
        self._serials.update(serials.tolist())

    def serials(self) -> Int64s:
        return np.array(sorted(self._serials.copy()), dtype=np.int64)

    def hide(self, entries: Entries) -> Entries:
        return entries[~among(entries.serials, self.serials())] if self._serials else entries

    def done(self, serials: Int64s) -> None:
        self._serials.difference_update(serials.tolist())
