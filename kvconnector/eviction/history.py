"""History: a bounded record of the chains that were used, and of when each came back."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_MARKS = 1 << 15
KEY_BYTES = 8
_RECENT_REQUESTS = 48  # requests


class Mark(NamedTuple):
    """One request's passage through a stretch of a chain, named by the stretch's last block. It outlives the blocks."""

    serial: int
    key: int
    prompt: int  # stands for the request
    born: int  # times are on the store's clock, which counts requests
    returned: int  # when the next request passed, or 0
    size: int  # of the stretch, in bytes
    kind: int  # what the model of reuse knows of it
    visits: int  # how many requests have passed here
    turns: int  # at a request's last block, how many times its conversation has come; elsewhere 0
    heat: int  # visits or turns, with the older ones fading, in thousandths


_SERIAL, _KEY, _RETURNED = map(Mark._fields.index, ("serial", "key", "returned"))


def _keys(rows: NDArray[np.int64]) -> list[bytes]:
    return list(rows[:, _KEY].astype("<i8").view(f"V{KEY_BYTES}").tolist())


def key_id(key: bytes) -> int:
    return int.from_bytes(key[:KEY_BYTES], "little", signed=True)


class History:
    """A ring of the latest marks."""

    def __init__(self) -> None:
        self._ring = np.zeros((MOST_MARKS, len(Mark._fields)), dtype=np.int64)
        self._open: dict[bytes, int] = {}  # the slot of each mark that nobody has come back to
        self.next_serial = 0

    def along(self, keys: Iterable[bytes]) -> dict[int, Mark]:
        """Return the open marks of a chain, by how many blocks lead up to each."""
        slots = self._open
        found = ((depth, slots[key[:KEY_BYTES]]) for depth, key in enumerate(keys, 1) if key[:KEY_BYTES] in slots)
        return {depth: Mark._make(self._ring[slot].tolist()) for depth, slot in found}

    def put(self, marks: Sequence[Mark] | NDArray[np.int64]) -> None:
        """Add marks, or rewrite those with the same serial."""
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
        """Put in marks that were read from a file, bar any that make no sense. No time or count is past `latest`."""
        mark = dict(zip(Mark._fields, rows.T, strict=True))
        sound = (mark["size"] > 0) & (mark["size"] < 1 << 56) & (mark["born"] > 0) & (mark["kind"] >= 0)
        for name, most in (("serial", 64), ("born", 1), ("returned", 1), ("visits", 1), ("turns", 1), ("heat", 1000)):
            sound &= (mark[name] >= 0) & (mark[name] <= most * latest + 1000)
        self.put(rows[sound])

    def bytes_per_request(self, now: int) -> float:
        """Return the bytes that each of the latest requests touched."""
        born, size = self.columns("born", "size")
        return float(size[born > now - _RECENT_REQUESTS].sum(dtype=np.float64)) / min(max(now, 1), _RECENT_REQUESTS)

    def columns(self, *names: str) -> list[NDArray[np.int64]]:
        """Return some fields of every mark."""
        used = self._ring[:, Mark._fields.index("born")] > 0
        return [self._ring[:, Mark._fields.index(name)][used] for name in names]
