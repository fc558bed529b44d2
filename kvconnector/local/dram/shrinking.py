"""Shrinks the arena of a store in use, and moves the blocks that are worth keeping out of the part that goes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from kvconnector.base import clock, quota
from kvconnector.base.pages import PAGE
from kvconnector.local.blocks import Clock
from kvconnector.local.dram import space
from kvconnector.local.dram.allocation import Evict, SlotSearch
from kvconnector.local.dram.store import Dram
from kvconnector.local.index import erasures, runs, tables, tenants, upgrade
from kvconnector.local.index.database import Transaction
from kvconnector.local.index.run import POSITION, Run, unpack_positions
from kvconnector.local.index.shares import Memory, Shares
from kvconnector.memory.kernel import Int64s

_BYTES_AT_ONCE, _RUNS_AT_ONCE = 64 << 20, 512  # engines' saves wait for each step
_ANY = (1 << 63) - 1


class _Move(NamedTuple):
    """A run that is out of the index, with its new positions, which are reserved under `number`."""

    run: Run
    number: int
    contents: dict[int, bytes]  # of the blocks that move, by their new positions


def resize_step(dram: Dram, size: int, remaining: Clock) -> bool:
    """Take one step toward the capacity `size`, and say whether another is needed.

    Raises `TimeoutError` while a writer has slots in the part that would go next.
    """
    began = clock.now()
    with dram.writing(remaining) as (txn, owner):
        tables.set_counter(txn, "resized", 1)
        if (end := tables.counter(txn, "end")) <= size:
            tables.set_counter(txn, "capacity", size)
            return False
        window = min(_BYTES_AT_ONCE, end - size // PAGE * PAGE)
        while len(touched := list(space.overlapping(txn, end - window, end))) > _RUNS_AT_ONCE:
            window = max(1, window // PAGE // 2) * PAGE
        if space.is_reserved(txn, end - window, end):
            raise TimeoutError("a writer is using the end of the arena")
        moves = _take_out(txn, dram, owner.id, end - window, touched)
    for move in moves:
        for position, content in move.contents.items():
            dram.arena.put_bytes(position, content)
    with dram.writing(remaining) as (txn, _):  # which also cuts the file
        for move in moves:
            _put_back(txn, dram, owner.id, move, began)
    return True


def _take_out(txn: Transaction, dram: Dram, owner: int, end: int, touched: list[tuple[Run, Int64s]]) -> list[_Move]:
    """End the arena at `end`. Each of the `touched` runs gets slots below that, or goes.

    It may evict the blocks that it outranks, or any that are not within a share while it is within its own.
    """
    for run, beyond in touched:
        runs.remove(txn, np.arange(run.serial, run.end))
        space.free_slots(txn, unpack_positions(run.positions)[beyond], run.slot)
    old = {at: dram.arena.bytes_at(at, run.slot) for run, beyond in touched for at in _at(run, beyond)}
    space.cut(txn, end)
    for name in ("end", "capacity"):
        tables.set_counter(txn, name, end)
    moves, out, moved_bytes, memory = [], Counter[int](), Counter[int](), Memory()
    for run, _ in touched:
        out[run.tenant] += run.length * run.slot
    # A run that has moved cannot be evicted in this step, so the small tenants go before the large.
    for run, beyond in sorted(touched, key=lambda each: (-each[0].pinned, out[each[0].tenant], -each[0].rank)):
        tenant = tenants.read(txn, run.tenant)
        shares = Shares(txn, tenant._replace(namespace_quota=quota.NONE, own_quota=quota.NONE), end, memory)
        shares.unlisted_bytes = moved_bytes[run.tenant]
        is_kept = run.pinned or run.leases or run.holds
        ceilings = np.full(len(beyond), _ANY if is_kept or shares.owed_bytes() >= run.length * run.slot else run.rank)
        slots = SlotSearch(txn, dram.arena, run.slot, ceilings, _ANY, Evict.ANY, 0, 0, None if is_kept else shares)
        slots.run()
        space.zero_limited(txn, dram.arena, [*slots.evicted, *[run] * bool(slots.lacking)])
        positions = unpack_positions(run.positions).copy()
        if slots.lacking:
            space.free_slots(txn, np.array([*np.delete(positions, beyond), *slots.found], np.int64), run.slot)
            continue
        positions[beyond] = slots.found
        space.reserve(txn, number := tables.next_tick(txn), owner, positions, run.slot, tenant)
        moved_bytes[run.tenant] += run.length * run.slot
        moved = run._replace(serial=number * upgrade.SERIALS_PER_TICK, positions=positions.astype(POSITION).tobytes())
        contents = {new: old[at] for new, at in zip(slots.found, _at(run, beyond), strict=True)}
        moves.append(_Move(moved._replace(leases=0, holds=0), number, contents))
    return moves


def _at(run: Run, blocks: Int64s) -> list[int]:
    return list(unpack_positions(run.positions)[blocks].tolist())


def _put_back(txn: Transaction, dram: Dram, owner: int, move: _Move, began: int) -> None:
    """Insert the run again, unless it has been erased, saved again, or has lost its scope or tenant meanwhile."""
    run = move.run
    keys = run.keys[run.lead * len(run.key(0)) :]
    query = (
        "SELECT EXISTS (SELECT 1 FROM scopes WHERE id = :scope) AND EXISTS (SELECT 1 FROM tenants WHERE id = :tenant) "
        f"AND NOT EXISTS (SELECT 1 FROM json_each(:items) AS item CROSS JOIN runs ON runs.key = {runs.KEY})"
    )
    is_wanted = txn.run(query, scope=run.scope, tenant=run.tenant, items=[0] * run.length, keys=keys)
    is_erased = erasures.cover(txn, dram.store, run.scope, tenants.read(txn, run.tenant), began)
    if is_erased or move.number <= tables.counter(txn, "spoiled") or not is_wanted:
        space.cancel(txn, dram.arena, owner, [move.number], is_spoiled=True)
    elif space.redeem(txn, move.number, owner):
        runs.put_back(txn, [run])
