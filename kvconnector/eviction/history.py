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
_MOST_PER_REQUEST = 48  # marks


class Mark(NamedTuple):
    """Records that one request used a stretch of a chain. It is kept after the blocks have been evicted.

    Times are on the store's clock, which counts requests. The DRAM index stores the fields in this order.
    """

    serial: int
    key: int = 0  # the `key_id` of the stretch's last block
    prompt: int = 0  # identifies the request
    born: int = 0  # when the request came
    returned: int = 0  # when the next request used the stretch, or 0 if none has yet
    size: int = 0  # of the stretch, in bytes
    kind: int = 0  # the stretch's `Traits.kind`
    visits: int = 0  # how many requests have used the stretch
    turns: int = 0  # in a request's last stretch, the turns of its conversation so far; elsewhere 0
    heat: int = 0  # visits or turns with exponential decay, in thousandths
    pace: int = 0  # the usual number of requests between two of those, or 0 before the second
    blocks: int = 0  # in the stretch
    first: int = 0  # the `key_id` of the stretch's first block, or 0 once another chain has branched off inside it
    probes: int = 0  # from `probes_of`
    credit: int = 0  # how far the store was ahead of LRU after the request; see `shadow`


_SERIAL, _KEY, _BORN, _RETURNED, _SIZE, _FIRST = map(
    Mark._fields.index, ("serial", "key", "born", "returned", "size", "first")
)


def _keys(rows: NDArray[np.int64]) -> list[bytes]:
    return list(rows[:, _KEY].astype("<i8").view(f"V{KEY_BYTES}").tolist())


def key_id(key: bytes) -> int:
    """Return the first eight bytes of `key` as a signed integer, which SQLite and numpy can hold."""
    return int.from_bytes(key[:KEY_BYTES], "little", signed=True)


def _probed(blocks: int) -> list[int]:
    return [blocks * ninth // 9 for ninth in range(1, 9)]


def probes_of(keys: Sequence[bytes], start: int, end: int) -> int:
    """Return one byte of each of eight evenly spaced keys of the stretch `keys[start:end]`, packed in an integer."""
    return key_id(bytes([keys[start + place][0] for place in _probed(end - start)]))


def common_blocks(mark: Mark, keys: Sequence[bytes], start: int) -> tuple[int, int]:
    """Return the least and the most blocks that `keys[start:]` can share with a stretch that it enters but leaves."""
    least, most = 1, min(mark.blocks - 1, len(keys) - start)
    for place, probe in zip(_probed(mark.blocks), mark.probes.to_bytes(8, "little", signed=True), strict=True):
        if place >= most or keys[start + place][0] != probe:
            return least, max(least, min(most, place))
        least = place + 1
    return least, most


class History:
    """A ring buffer of the latest marks. A mark is open until another request uses its stretch."""

    def __init__(self) -> None:
        self._ring = np.zeros((MOST_MARKS, len(Mark._fields)), dtype=np.int64, order="F")
        self._open_bytes = np.zeros(MOST_MARKS)  # by slot: the size of an open mark, and 0 for another
        self._open: dict[bytes, int] = {}  # the slot of each open mark, by its key
        self.next_serial = 0

    def along(self, keys: Iterable[bytes]) -> dict[int, Mark]:
        """Return the open marks on the chain `keys`, by the number of blocks up to the end of each mark's stretch."""
        slots = self._open
        found = ((depth, slots[key[:KEY_BYTES]]) for depth, key in enumerate(keys, 1) if key[:KEY_BYTES] in slots)
        return {depth: self._at(slot) for depth, slot in found}

    def beginning_with(self, key: bytes) -> Mark | None:
        """Return the open mark whose stretch has several blocks and begins with `key`, if there is one."""
        for slot in (self._ring[: self.next_serial, _FIRST] == key_id(key)).nonzero()[0]:
            if self._open_bytes[slot] and (mark := self._at(slot)).blocks > 1:
                return mark
        return None

    def latest(self) -> Mark | None:
        mark = self._at((self.next_serial - 1) % MOST_MARKS)
        return mark if mark.born else None

    def bytes_ahead_of(self, mark: Mark) -> int:
        """Return the bytes that LRU would evict later than the stretch of the open `mark`.

        Those are the stretches of later requests, and those before it in its own. The open marks count each once.
        """
        slot, later = mark.serial % MOST_MARKS, min(max(0, self.next_serial - mark.serial), MOST_MARKS)
        total = (
            self._open_bytes[slot : slot + later].sum() + self._open_bytes[: max(0, slot + later - MOST_MARKS)].sum()
        )
        near = np.arange(slot - _MOST_PER_REQUEST, slot + _MOST_PER_REQUEST) % MOST_MARKS
        own = self._open_bytes[near] * (self._ring[near, _BORN] == mark.born)
        return int(total + own[:_MOST_PER_REQUEST].sum() - own[_MOST_PER_REQUEST:].sum())

    def covers(self, size: int) -> bool:
        """Say whether the history still knows of the last `size` bytes of distinct blocks, or of all if fewer."""
        return self.next_serial <= MOST_MARKS or self._open_bytes.sum() >= size

    def _at(self, slot: int) -> Mark:
        return Mark._make(self._ring[slot].tolist())

    def put(self, marks: Sequence[Mark] | NDArray[np.int64]) -> None:
        """Add `marks`. One whose serial number is already present replaces the earlier version."""
        rows = np.asarray(marks, dtype=np.int64).reshape(-1, len(Mark._fields))
        slots = rows[:, _SERIAL] % MOST_MARKS
        for key, slot in zip(_keys(self._ring[slots]), slots.tolist(), strict=True):
            if self._open.get(key) == slot:
                del self._open[key]
        self._ring[slots] = rows
        waiting = rows[:, _RETURNED] == 0
        self._open_bytes[slots] = rows[:, _SIZE] * waiting
        self._open.update(zip(_keys(rows[waiting]), slots[waiting].tolist(), strict=True))
        self.next_serial = max(self.next_serial, int(rows[:, _SERIAL].max(initial=-1)) + 1)

    def put_valid(self, rows: NDArray[np.int64], latest: int) -> None:
        """Add marks that were read from an index, and skip those with impossible values.

        `latest` is the index's tick, which bounds every time and count in a valid mark.
        """
        mark = dict(zip(Mark._fields, rows.T, strict=True))
        sound = (mark["size"] > 0) & (mark["size"] < 1 << 56) & (mark["born"] > 0) & (mark["kind"] >= 0)
        sound &= (mark["blocks"] > 0) & (mark["blocks"] <= 1 << 24)
        counts = dict.fromkeys(("born", "returned", "visits", "turns", "pace"), 1)
        for name, most in (counts | {"serial": 64, "heat": 1000}).items():
            sound &= (mark[name] >= 0) & (mark[name] <= most * latest + 1000)
        self.put(rows[sound])

    def bytes_per_request(self, now: int) -> float:
        """Return the mean number of bytes that the last few requests before `now` used."""
        born, size = self.columns("born", "size")
        return float(size[born > now - _RECENT_REQUESTS].sum(dtype=np.float64)) / min(max(now, 1), _RECENT_REQUESTS)

    def columns(self, *names: str) -> list[NDArray[np.int64]]:
        """Return one array for each of the fields `names`, with its value in every mark."""
        written = self._ring[: self.next_serial]
        used = written[:, _BORN] > 0
        return [written[:, Mark._fields.index(name)][used] for name in names]
