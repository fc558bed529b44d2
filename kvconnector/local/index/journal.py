"""Tells other processes which blocks a tier has gained and lost, for as long as any of them follows it.

An entry is a list of topics: the start of each added key, and the group of each removed serial number. A topic only
says where to look, so a wrong or lost entry is never taken for the tier's contents.

Positions count bytes. Writers go on until `journal limit`, which followers keep raising. So the journal is bounded, and
stops by itself after the last follower has ended.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kvconnector.local.index import tables
from kvconnector.local.index.database import Transaction
from kvconnector.local.index.run import KEY_BYTES, Run
from kvconnector.memory.kernel import Int64s

_TOPIC = np.dtype("<i8")
_SERIAL_BITS = 17  # the blocks of one write to DRAM, or of one run on disk, differ only in these
_ROW_BYTES = 24
_AHEAD, _BEHIND, _RENEWAL = 2 << 20, 1 << 20, 256 << 10
_SINCE = (
    "SELECT (SELECT value FROM counters WHERE name = 'journal') AS end, "
    "(SELECT value FROM counters WHERE name = 'journal limit') AS most, "
    "count(*) AS entries, coalesce(group_concat(hex(topics), ''), '') AS content FROM journal WHERE start >= :start"
)


def topics_of_keys(keys: Iterable[bytes]) -> list[int]:
    return [int.from_bytes(key[: _TOPIC.itemsize], "little", signed=True) for key in keys]


def topics_of_serials(serials: Int64s) -> list[int]:
    return list(set((serials >> _SERIAL_BITS).tolist()))


def is_followed(txn: Transaction) -> bool:
    return tables.counter(txn, "journal") < tables.counter(txn, "journal limit")


def note_added(txn: Transaction, added: Sequence[Run]) -> None:
    if is_followed(txn):
        keys = b"".join(run.keys[-run.length * KEY_BYTES :] for run in added)
        _append(txn, np.frombuffer(keys, _TOPIC)[:: KEY_BYTES // _TOPIC.itemsize].tobytes())


def note_removed(txn: Transaction, serials: Int64s) -> None:
    if is_followed(txn):
        _append(txn, np.array(topics_of_serials(serials), _TOPIC).tobytes())


def read(txn: Transaction, start: int) -> tuple[list[int] | None, int, bool]:
    """Return the topics from the position `start` on, the position after them, and whether `renew` is due.

    The topics are None if any change since `start` may be missing from them.
    """
    ((end, limit, entries, content),) = txn.rows("end, most, entries, content", _SINCE, start=start)
    if type(end) is not int or type(limit) is not int:
        return None, -1, True
    is_whole = end < limit and end - start == entries * _ROW_BYTES + len(content) // 2
    is_whole &= len(content) % (2 * _TOPIC.itemsize) == 0
    topics = np.frombuffer(bytes.fromhex(content), _TOPIC).tolist() if is_whole else None
    return topics, end, limit - end < _AHEAD - _RENEWAL


def renew(txn: Transaction) -> None:
    """Have the writers go on, and delete the old entries."""
    end = tables.counter(txn, "journal")
    if not is_followed(txn):  # a gap shows the other followers that changes went unrecorded
        end = tables.set_counter(txn, "journal", end + 1)
    tables.set_counter(txn, "journal limit", end + _AHEAD)
    txn.run("DELETE FROM journal WHERE start < :start OR start >= :end", start=end - _BEHIND, end=end)


def _append(txn: Transaction, topics: bytes) -> None:
    start = tables.counter(txn, "journal")
    txn.run("INSERT OR REPLACE INTO journal VALUES (:start, :topics)", start=start, topics=topics)
    tables.set_counter(txn, "journal", start + _ROW_BYTES + len(topics))
