"""Finds a chain's blocks in the table `runs`, deriving as few of its keys as possible.

Each key digests the whole chain before it. So if a run's first and last keys are the chain's, all between them are too.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from kvconnector.local.blocks import BATCH_BLOCKS, NEEDS_KEY, SECTION_BLOCKS, Blocks
from kvconnector.local.entries import NO_ENTRIES, Entries, Span, Tail, among, counted_up, spans
from kvconnector.local.index import runs
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.run import CRC, POSITION, unpack_positions
from kvconnector.memory.kernel import Int64s

# An item is how many blocks are wanted from its key on. `last` is the key of the run's last block among those.
_HEADS = (
    "SELECT item.key AS number, serial, count, slot, high, born, positions, crcs, "
    "substr(keys, -32 * (max(0, count - item.value) + 1), 32) AS last "
    f"FROM json_each(:wanted) AS item CROSS JOIN runs ON runs.key = {runs.KEY}"
)
# A row without a count says that the item's section has runs that begin later in it.
_HEADS_AND_OTHERS = (
    f"{_HEADS} UNION ALL SELECT item.key, 0, NULL, 0, 0, 0, '', '', '' FROM json_each(:wanted) AS item "
    f"WHERE item.value > 1 AND (EXISTS (SELECT 1 FROM runs WHERE section = {runs.KEY}) "
    "OR EXISTS (SELECT 1 FROM runs WHERE section = :scope))"
)
_ARE_NEW = (
    "SELECT substr(keys, -32) = :parent "
    f"AND NOT EXISTS (SELECT 1 FROM json_each(:items) AS item CROSS JOIN runs ON runs.key = {runs.KEY}) "
    "FROM runs WHERE serial <= :serial ORDER BY serial DESC LIMIT 1"
)
_WITHOUT_BLOBS = "number, serial, count, slot, high, born, hex(last), '', ''"
_WITH_BLOBS = "number, serial, count, slot, high, born, hex(last), hex(positions), hex(crcs)"


class _Match(NamedTuple):
    """The leading blocks of a run that lie on the chain. The blobs are still in hexadecimal."""

    place: int
    length: int
    serial: int
    high: int  # the highest position in the whole run
    born: int
    positions: str
    crcs: str


def find(txn: Transaction, blocks: Blocks, places: Int64s, *, to_read: bool = True) -> Entries:
    """Return the entries of those of `places` that are stored. Both ascend. Raises `Damaged` for an invalid row.

    Unless they are `to_read`, each has the highest position in its run and no checksum, which is quicker.
    """
    return Entries.joined([_find(txn, blocks, batch, to_read) for batch in blocks.batches(places)])


def are_new(txn: Transaction, blocks: Blocks, places: Int64s, tail: Tail | None) -> bool:
    """Say cheaply that none of a few `places` is stored, if they follow `tail`. False means that `find` must be asked.

    If the run of the block before them still ends with it, a run that holds any of them must begin with one of them.
    This holds only in DRAM, which has each block once.
    """
    if not (tail and places[0] == tail.place + 1 and places[-1] - tail.place == len(places) <= SECTION_BLOCKS):
        return False
    parent, *keys = blocks.keys[tail.place : tail.place + 1 + len(places)]
    return bool(txn.run(_ARE_NEW, serial=tail.serial, parent=parent, items=[0] * len(keys), keys=b"".join(keys)))


def stored(txn: Transaction, blocks: Blocks, wanted: range) -> tuple[list[Span], int]:
    """Return the spans of `wanted` that are usable in DRAM, and a position beyond all of them.

    It stops soon after a gap, unless the group has a window. It is quicker than `find`, and makes no array.
    """
    found: list[Span] = []
    highest, oldest = 0, blocks.tenant.oldest()
    for start in range(wanted.start, wanted.stop, BATCH_BLOCKS):
        end = min(start + BATCH_BLOCKS, wanted.stop)
        for place, length, _, high, born, _, _ in _search(txn, blocks, [(start, end)], _WITHOUT_BLOBS):
            if place + length > start and born >= oldest and not (blocks.lacks_key and born & NEEDS_KEY):
                first = found.pop()[0] if found and found[-1][1] >= place else max(place, start)
                found.append((first, place + length))
                highest = max(highest, high)
        if found != [(wanted.start, end)] and not blocks.windowed:
            break
    return found, highest


def _find(txn: Transaction, blocks: Blocks, places: Int64s, to_read: bool) -> Entries:
    if not (matches := _search(txn, blocks, spans(places), _WITH_BLOBS if to_read else _WITHOUT_BLOBS)):
        return NO_ENTRIES
    firsts, counts, serials, highs, born, positions, crcs = zip(*matches, strict=True)
    table = np.empty((5, sum(counts)), dtype=np.int64)
    table[0], table[1] = counted_up(firsts, counts), counted_up(serials, counts)
    table[2] = unpack_positions(bytes.fromhex("".join(positions))) if to_read else np.array(highs).repeat(counts)
    table[3] = np.frombuffer(bytes.fromhex("".join(crcs)), CRC) if to_read else 0
    table[4] = np.array(born).repeat(counts) if len(born) > 1 else born[0]
    if table.shape[1] == len(places) and (table[0] == places).all():
        return Entries(table)
    # The disk can hold a block in two runs, if one was written from a row of format 1.
    is_first = np.append(True, table[0, 1:] > np.maximum.accumulate(table[0, :-1]))
    return Entries(table[:, is_first & among(table[0], places)])


def _search(txn: Transaction, blocks: Blocks, wanted: list[Span], columns: str) -> list[_Match]:
    """Return, in order, the runs that lie on the chain in the sections of `wanted`, up to the last wanted place."""
    ends = {}  # by each section's first place
    for place, end in wanted:
        while place < end:
            start, place = blocks.section_of(place)
            ends[start] = min(place, end)
    matches, divided = _probe(txn, blocks, columns, _HEADS_AND_OTHERS, ends, [blocks.keys[start] for start in ends])
    if divided:
        covered = {match.place: match.length for match in matches}
        if rests := [rest for start in divided if (rest := range(start + covered.get(start, 1), ends[start]))]:
            keys = [key for rest in rests for key in blocks.keys[rest.start : rest.stop]]
            ends = {place: rest.stop for rest in rests for place in rest}
            matches += _probe(txn, blocks, columns, _HEADS, ends, keys)[0]
    return sorted(matches)


def _probe(
    txn: Transaction, blocks: Blocks, columns: str, query: str, ends: dict[int, int], keys: list[bytes]
) -> tuple[list[_Match], list[int]]:
    """Look for a run at each place in `ends`, up to its end. Also returns the places of the rows without a count."""
    starts, wanted, slot = list(ends), [end - start for start, end in ends.items()], blocks.slot
    matches, divided = [], []
    for number, serial, length, stored_slot, high, born, last, positions, crcs in txn.rows(
        columns, query, wanted=wanted, keys=b"".join(keys), scope=blocks.scope
    ):
        place = starts[number]
        if length is None:
            divided.append(place)
            continue
        if not (
            type(length) is type(serial) is type(high) is type(born) is int
            and 0 <= serial < 1 << 62
            and 0 < length <= SECTION_BLOCKS
            and stored_slot == slot
            and (
                columns is _WITHOUT_BLOBS
                or 2 * length == len(positions) / POSITION.itemsize == len(crcs) / CRC.itemsize
            )
        ):
            raise Damaged("the index holds an impossible run")
        count = min(length, wanted[number])
        if count > 1 and bytes.fromhex(last) != blocks.keys[place + count - 1]:
            count = _common_length(txn, blocks, place, serial, count)
        if count < length:
            positions, crcs = positions[: 2 * count * POSITION.itemsize], crcs[: 2 * count * CRC.itemsize]
        matches.append(_Match(place, count, serial, high, born, positions, crcs))
    return matches, divided


def _common_length(txn: Transaction, blocks: Blocks, place: int, serial: int, most: int) -> int:
    """Return after how many blocks, up to `most`, the chain branches off the run that begins at `place`."""
    found = runs.select(txn, "SELECT * FROM runs WHERE serial = :serial", serial=serial)
    inside = range(min(most, found[0].length) if found else 1)
    return bisect_left(inside, True, 1, key=lambda block: found[0].key(block) != blocks.keys[place + block])
