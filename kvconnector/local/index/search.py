"""Finds a chain's blocks in the table `runs`, deriving as few of its keys as possible.

Each key digests the whole chain before it. So if a run's first and last keys are the chain's, all between them are too.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from kvconnector.local.blocks import Blocks
from kvconnector.local.entries import NO_ENTRIES, Entries, among, counted_up, stretches
from kvconnector.local.index import runs
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.run import CRC, POSITION, unpack_positions
from kvconnector.memory.kernel import Int64s

# An item is how many blocks are wanted from its key on. `last` is the key of the run's last block among those.
_HEADS = (
    "SELECT item.key AS number, serial, count, slot, positions, crcs, "
    "substr(keys, -32 * (max(0, count - item.value) + 1), 32) AS last "
    f"FROM json_each(:wanted) AS item CROSS JOIN runs ON runs.key = {runs.KEY}"
)
# A row without a count says that the item's section has runs that begin later in it.
_HEADS_AND_OTHERS = (
    f"{_HEADS} UNION ALL SELECT item.key, 0, NULL, 0, '', '', '' FROM json_each(:wanted) AS item WHERE item.value > 1 "
    f"AND (EXISTS (SELECT 1 FROM runs WHERE section = {runs.KEY}) "
    "OR EXISTS (SELECT 1 FROM runs WHERE section = :scope))"
)
_COLUMNS = "number, serial, count, slot, hex(last), hex(positions), hex(crcs)"


class _Match(NamedTuple):
    """The leading blocks of a run that lie on the chain. The blobs are still in hexadecimal."""

    place: int
    length: int
    serial: int
    positions: str
    crcs: str


def find(txn: Transaction, blocks: Blocks, places: Int64s) -> Entries:
    """Return the entries of those of `places` that are stored. Both ascend. Raises `Damaged` for an invalid row."""
    return Entries.joined([_find(txn, blocks, batch) for batch in blocks.batches(places)])


def _find(txn: Transaction, blocks: Blocks, places: Int64s) -> Entries:
    sections = blocks.sections_of(places)
    lasts = [end - 1 for _, end in stretches(sections[1:] == sections[:-1])]
    ends = dict(zip(sections[lasts].tolist(), (places[lasts] + 1).tolist(), strict=True))
    matches, divided = _probe(txn, blocks, _HEADS_AND_OTHERS, ends, [blocks.keys[start] for start in ends])
    covered = {match.place: match.length for match in matches}
    if rests := [rest for start in divided if (rest := range(start + covered.get(start, 1), ends[start]))]:
        keys = [key for rest in rests for key in blocks.keys[rest.start : rest.stop]]
        matches += _probe(txn, blocks, _HEADS, {place: rest.stop for rest in rests for place in rest}, keys)[0]
    if not matches:
        return NO_ENTRIES
    matches.sort()
    firsts, counts, serials, positions, crcs = zip(*matches, strict=True)
    table = np.empty((4, sum(counts)), dtype=np.int64)
    table[0], table[1] = counted_up(firsts, counts), counted_up(serials, counts)
    table[2] = unpack_positions(bytes.fromhex("".join(positions)))
    table[3] = np.frombuffer(bytes.fromhex("".join(crcs)), CRC)
    if table.shape[1] == len(places) and (table[0] == places).all():
        return Entries(table)
    # The disk can hold a block in two runs, if one was written from a row of format 1.
    is_first = np.append(True, table[0, 1:] > np.maximum.accumulate(table[0, :-1]))
    return Entries(table[:, is_first & among(table[0], places)])


def _probe(
    txn: Transaction, blocks: Blocks, query: str, ends: dict[int, int], keys: list[bytes]
) -> tuple[list[_Match], list[int]]:
    """Look for a run at each place in `ends`, up to its end. Also returns the places of the rows without a count."""
    starts, wanted, slot = list(ends), [end - start for start, end in ends.items()], blocks.slot
    matches, divided = [], []
    for number, serial, stored, stored_slot, last, positions, crcs in txn.rows(
        _COLUMNS, query, wanted=wanted, keys=b"".join(keys), scope=blocks.scope
    ):
        place = starts[number]
        if stored is None:
            divided.append(place)
            continue
        if not (
            type(stored) is type(serial) is int
            and 0 <= serial < 1 << 62
            and stored_slot == slot
            and 0 < 2 * stored == len(positions) / POSITION.itemsize == len(crcs) / CRC.itemsize
        ):
            raise Damaged("the index holds an impossible run")
        count = min(stored, wanted[number])
        if count > 1 and bytes.fromhex(last) != blocks.keys[place + count - 1]:
            count = _common_length(txn, blocks, place, serial, count)
        positions, crcs = positions[: 2 * count * POSITION.itemsize], crcs[: 2 * count * CRC.itemsize]
        matches.append(_Match(place, count, serial, positions, crcs))
    return matches, divided


def _common_length(txn: Transaction, blocks: Blocks, place: int, serial: int, most: int) -> int:
    """Return after how many blocks, up to `most`, the chain branches off the run that begins at `place`."""
    found = runs.select(txn, "SELECT * FROM runs WHERE serial = :serial", serial=serial)
    inside = range(min(most, found[0].length) if found else 1)
    return bisect_left(inside, True, 1, key=lambda block: found[0].key(block) != blocks.keys[place + block])
