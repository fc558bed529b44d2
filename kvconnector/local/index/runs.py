"""Adds, splits, changes and deletes the rows of the table `runs`. Blocks are named by their serial numbers."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from kvconnector.base import clock
from kvconnector.local.blocks import SECTION_BLOCKS, Blocks
from kvconnector.local.entries import Entries, Span, among, counted_up, spans, stretches
from kvconnector.local.index import journal, tables, tenants
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.run import COLUMNS, CRC, KEY_BYTES, NUMBERS, POSITION, Run, unpack_positions
from kvconnector.local.index.tables import column
from kvconnector.memory.kernel import Int64s, Mask

KEY = "substr(:keys, 32 * item.key + 1, 32)"
"""SQL for the key of `item` in a query over `json_each(...) AS item`. `:keys` is all the keys, concatenated."""

IN_SPAN = f"runs.serial >= {column(0)} AND runs.serial < {column(1)}"
"""SQL for whether a run begins inside `item`, which is a list that starts with a span of serial numbers."""

BETWEEN = "serial >= :start AND serial < :end"

OVERLAPPING = (
    "SELECT * FROM runs WHERE serial IN (SELECT serial FROM json_each(:spans) AS item CROSS JOIN runs "
    f"ON serial > {column(0)} - {SECTION_BLOCKS} AND serial < {column(1)} AND serial + count > {column(0)})"
)
"""The query for the runs that have a block in any of `:spans`."""

# The blocks of one answer are generated over minutes, and must still share a run.
_LEEWAY_SHARE, _MOST_LEEWAY = 64, 600 * clock.SECOND

_STRADDLING = (
    "SELECT * FROM runs WHERE serial IN (SELECT serial FROM json_each(:cuts) AS item CROSS JOIN runs "
    "ON serial = (SELECT max(serial) FROM runs WHERE serial < item.value) AND serial + count > item.value)"
)
# Each item has a run's numbers, and then the start and the length in `:blobs` of each of its blobs.
_BLOBS = [f"substr(:blobs, {column(at)}, {column(at + 1)})" for at in range(NUMBERS + 4, NUMBERS + 16, 2)]
_INSERT = (
    f"INSERT INTO runs SELECT {', '.join(map(column, range(NUMBERS + 3)))}, {_BLOBS[0]}, "
    f"coalesce(nullif({_BLOBS[1]}, x''), {column(NUMBERS + 3)}), nullif({_BLOBS[2]}, x''), {', '.join(_BLOBS[3:])} "
    "FROM json_each(:rows) AS item"
)


def select(txn: Transaction, query: str, **parameters: object) -> list[Run]:
    """Return the runs that `query` selects, by serial number. Raises `Damaged` for an invalid row."""
    return sorted(map(Run.from_row, txn.rows(COLUMNS, query, **parameters)))


def form(
    blocks: Blocks,
    places: Int64s,
    positions: Int64s,
    crcs: Int64s,
    born: Int64s,
    ranks: Int64s | None = None,
    *,
    used: int = 0,
    dirty: int = 0,
) -> list[Run]:
    """Return the fewest runs that hold `places`, which ascend. The caller must give each a serial number."""
    step, continues = 1 if blocks.windowed else -1, (places[1:] - places[:-1] == 1) & (born[1:] == born[:-1])
    if ranks is not None:
        continues &= ranks[1:] - ranks[:-1] == step
    positions, checksums, formed = positions.astype(POSITION), crcs.astype(CRC), []
    for first, stop in stretches(continues):
        while first < stop:
            section, section_end = blocks.section_of(place := int(places[first]))
            end = first + (count := min(stop - first, section_end - place))
            rank = 0 if ranks is None else int(ranks[first if step > 0 else end - 1])
            numbers = (0, count, blocks.slot, blocks.scope, step, blocks.depths[place], rank, used, 0, 0, dirty)
            keys, parent = b"".join(blocks.keys[section : place + count]), blocks.parent_of(place) or b""
            blobs = parent, positions[first:end].tobytes(), checksums[first:end].tobytes(), keys
            formed.append(Run(*numbers, blocks.tenant.id, int(born[first]), 0, *blobs))
            first = end
    return formed


def add(txn: Transaction, blocks: Blocks, new: Sequence[Run], after: int | None) -> int:
    """Insert `new`, whose blocks must not be in the table yet, and return the last block's serial number.

    `after` is a serial number that ended a run when it was given out. If the first of `new` continues that run, it is
    appended to it, so that a chain that is copied in small batches still has long runs.
    """
    tables.add_scope(txn, blocks)
    tenants.record(txn, blocks.tenant)
    journal.note_added(txn, new)
    if after is not None and new[0].lead:
        leeway = min(blocks.tenant.max_age // _LEEWAY_SHARE or _MOST_LEEWAY, _MOST_LEEWAY)
        for earlier in select(txn, OVERLAPPING, spans=[(after, after + 1)]):
            if earlier.end == after + 1 and (both := earlier.extended(new[0], leeway)):
                _delete(txn, [earlier])
                new = [both, *new[1:]]
    _insert(txn, new)
    # A flipped bit can put one key out of order in SQLite's B-tree. SQLite reports no error, but can no longer find the
    # keys around it.
    findable = f"SELECT count(*) FROM json_each(:items) AS item CROSS JOIN runs ON runs.key = {KEY}"
    if txn.run(findable, items=[0] * len(new), keys=b"".join(run.key(0) for run in new)) != len(new):
        raise Damaged("the index cannot find the keys that it was just given")
    return new[-1].end - 1


def put_back(txn: Transaction, removed: Sequence[Run]) -> None:
    """Insert runs that were taken out of the table. Their scopes and tenants must still be there."""
    journal.note_added(txn, removed)
    _insert(txn, removed)


def split(txn: Transaction, chosen: Sequence[Sequence[int]]) -> None:
    """Split runs so that each lies wholly inside or outside each of the spans `chosen`."""
    cuts = sorted({cut for span in chosen for cut in span[:2]})
    if straddling := select(txn, _STRADDLING, cuts=cuts):
        _delete(txn, straddling)
        _insert(txn, [part for run in straddling for part in _parts(run, cuts)])


def update(txn: Transaction, chosen: list[Span], change: str, **parameters: object) -> None:
    """Apply the SQL assignments `change` to exactly the blocks in the spans `chosen`."""
    split(txn, chosen)
    these = f"SELECT serial FROM json_each(:spans) AS item CROSS JOIN runs ON {IN_SPAN}"
    txn.run(f"UPDATE runs SET {change} WHERE serial IN ({these})", spans=chosen, **parameters)


def remove(txn: Transaction, serials: Int64s) -> list[Run]:
    """Delete the blocks with these serial numbers, and return those that were there."""
    if not (chosen := spans(np.sort(serials))):
        return []
    touched, cuts = select(txn, OVERLAPPING, spans=chosen), [cut for span in chosen for cut in span]
    kept: list[Run] = []
    removed: list[Run] = []
    for run in touched:
        for part in _parts(run, cuts):
            (removed if bisect_right(cuts, part.serial) % 2 else kept).append(part)
    _delete(txn, touched)
    _insert(txn, kept)
    journal.note_removed(txn, serials)
    return removed


def remove_between(txn: Transaction, start: int, end: int) -> None:
    """Delete the runs that begin from the serial number `start` up to `end`."""
    if journal.is_followed(txn):
        journal.note_removed(txn, serials_of(txn, f"SELECT * FROM runs WHERE {BETWEEN}", start=start, end=end))
    txn.run(f"DELETE FROM runs WHERE {BETWEEN}", start=start, end=end)


def still_there(txn: Transaction, serials: Int64s) -> Mask:
    """Say which of these blocks have not been evicted or removed."""
    return among(serials, serials_of(txn, OVERLAPPING, spans=spans(serials)))


def serials_of(txn: Transaction, query: str, **parameters: object) -> Int64s:
    """Return the serial number of every block in the runs that `query` selects, in ascending order."""
    rows = txn.numbers("serial, count", query, **parameters)
    if not all(0 < count <= SECTION_BLOCKS and 0 <= serial < 1 << 62 for serial, count in rows):
        raise Damaged("the index holds an impossible run")
    return counted_up([serial for serial, _ in rows], [count for _, count in rows])


def describe(txn: Transaction, chosen: Sequence[Run]) -> tuple[Blocks, Entries]:
    """Return the blocks of some runs of one scope and tenant, and their entries in that order. Raises `Damaged`."""
    keys = np.frombuffer(b"".join(run.keys for run in chosen), f"V{KEY_BYTES}").tolist()
    depths = [depth for run in chosen for depth in range(run.depth - run.lead, run.depth + run.length)]
    starts, counts = [*accumulate((run.lead + run.length for run in chosen), initial=0)], [run.length for run in chosen]
    firsts = [start + run.lead for start, run in zip(starts, chosen, strict=False)]
    parents = {first: run.parent for first, run in zip(firsts, chosen, strict=True)}
    try:
        ((size, windowed, description),) = txn.rows(
            "size, windowed, description", "SELECT * FROM scopes WHERE id = :id", id=chosen[0].scope
        )
        blocks = Blocks(
            chosen[0].scope,
            description,
            size,
            bool(windowed),
            keys,
            lambda place: parents.get(place, keys[place - 1]),
            depths,
            lambda place: (starts[(after := bisect_right(starts, place)) - 1], starts[after]),
            tenants.read(txn, chosen[0].tenant),
        )
        json.loads(description)
        if type(size) is not int or size <= 0 or any(run.slot != blocks.slot for run in chosen):
            raise ValueError("an impossible block")
    except (TypeError, ValueError) as error:
        raise Damaged(f"the index is damaged: {error}") from None
    serials = counted_up([run.serial for run in chosen], counts)
    positions = unpack_positions(b"".join(run.positions for run in chosen))
    crcs = np.frombuffer(b"".join(run.crcs for run in chosen), CRC)
    born = np.repeat([run.born for run in chosen], counts)
    return blocks, Entries(np.array([counted_up(firsts, counts), serials, positions, crcs, born], dtype=np.int64))


def _parts(run: Run, cuts: list[int]) -> Iterator[Run]:
    inside = cuts[bisect_right(cuts, run.serial) : bisect_left(cuts, run.end)]
    return (run.part(first, end) for first, end in pairwise([run.serial, *inside, run.end]))


def _delete(txn: Transaction, old: Sequence[Run]) -> None:
    if old:
        txn.run("DELETE FROM runs WHERE serial IN (SELECT value FROM json_each(:at))", at=[run.serial for run in old])


def _insert(txn: Transaction, new: Sequence[Run]) -> None:
    rows, blobs, start = [], [], 1
    for run in new:
        positions = np.frombuffer(run.positions, POSITION).tolist()
        # `section` tells a search that more runs lie in the section of that key. Where the key is not known, the
        # scope stands for it.
        row: list[object] = [*run[:NUMBERS], min(positions), max(positions), run.seal]
        row.append(run.scope if run.depth % SECTION_BLOCKS else None)
        section = run.keys[:KEY_BYTES] if run.lead else b""
        for blob in (run.key(0), section, run.parent, run.positions, run.crcs, run.keys):
            row += start, len(blob)
            start += len(blob)
            blobs.append(blob)
        rows.append(row)
    if rows:
        txn.run(_INSERT, rows=rows, blobs=b"".join(blobs))
