"""Keeps a bounded record of the chains that requests used, and of when each was used again.

A request's chain is divided into stretches of consecutive blocks, and each stretch is recorded as one `Mark`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_MARKS = 1 << 15
KEY_BYTES = 8
_RECENT_REQUESTS = 48  # requests


class Mark(NamedTuple):
    """Records that one request used a stretch of a chain. It is kept after the blocks have been evicted.

    Times are on the store's clock, which counts requests. The DRAM index stores the fields in this order.
    """

    serial: int
    key: int  # the `key_id` of the stretch's last block
    prompt: int  # identifies the request
    born: int  # when the request came
    returned: int  # when the next request used the stretch, or 0 if none has yet
    size: int  # of the stretch, in bytes
    kind: int  # the stretch's `Traits.kind`
    visits: int  # how many requests have used the stretch
    turns: int  # in a request's last stretch, the turns of its conversation so far; elsewhere 0
    heat: int  # visits or turns with exponential decay, in thousandths


_SERIAL, _KEY, _RETURNED = map(Mark._fields.index, ("serial", "key", "returned"))


def _keys(rows: NDArray[np.int64]) -> list[bytes]:
    return list(rows[:, _KEY].astype("<i8").view(f"V{KEY_BYTES}").tolist())


def key_id(key: bytes) -> int:
    """Return the first eight bytes of `key` as a signed integer, which SQLite and numpy can hold."""
    return int.from_bytes(key[:KEY_BYTES], "little", signed=True)


class History:
    """A ring buffer of the latest marks. A mark is open until another request uses its stretch."""

    def __init__(self) -> None:
        self._ring = np.zeros((MOST_MARKS, len(Mark._fields)), dtype=np.int64)
        self._open: dict[bytes, int] = {}  # the slot of each open mark, by its key
        self.next_serial = 0

    def along(self, keys: Iterable[bytes]) -> dict[int, Mark]:
        """Return the open marks on the chain `keys`, by the number of blocks up to the end of each mark's stretch."""
        slots = self._open
        found = ((depth, slots[key[:KEY_BYTES]]) for depth, key in enumerate(keys, 1) if key[:KEY_BYTES] in slots)
        return {depth: Mark._make(self._ring[slot].tolist()) for depth, slot in found}

    def put(self, marks: Sequence[Mark] | NDArray[np.int64]) -> None:
        """Add `marks`. One whose serial number is already present replaces the earlier version."""
        rows = np.asarray(marks, dtype=np.int64).reshape(-1, len(Mark._fields))
        slots = rows[:, _SERIAL] % MOST_MARKS
        for key, slot in zip(_keys(self._ring[slots]), slots.tolist(), strict=True):
            if self._open.get(key) == slot:
                del self._open[key]
        self._ring[slots] = rows
        waiting = rows[:, _RETURNED] == 0
        self._open.update(zip(_keys(rows[waiting]), slots[waiting].tolist(), strict=True))
        self.next_serial = max(self.next_serial, int(rows[:, _SERIAL].max(initial=-1)) + 1)

    def put_valid(self, rows: NDArray[np.int64], latest: int) -> None:
        """Add marks that were read from an index, and skip those with impossible values.

        `latest` is the index's tick, which bounds every time and count in a valid mark.
        """
        mark = dict(zip(Mark._fields, rows.T, strict=True))
        sound = (mark["size"] > 0) & (mark["size"] < 1 << 56) & (mark["born"] > 0) & (mark["kind"] >= 0)
        for name, most in (("serial", 64), ("born", 1), ("returned", 1), ("visits", 1), ("turns", 1), ("heat", 1000)):
            sound &= (mark[name] >= 0) & (mark[name] <= most * latest + 1000)
        self.put(rows[sound])

    def bytes_per_request(self, now: int) -> float:
        """Return the mean number of bytes that the last few requests before `now` used."""
        born, size = self.columns("born", "size")
        return float(size[born > now - _RECENT_REQUESTS].sum(dtype=np.float64)) / min(max(now, 1), _RECENT_REQUESTS)

    def columns(self, *names: str) -> list[NDArray[np.int64]]:
        """Return one array for each of the fields `names`, with its value in every mark."""
        used = self._ring[:, Mark._fields.index("born")] > 0
        return [self._ring[:, Mark._fields.index(name)][used] for name in names]
