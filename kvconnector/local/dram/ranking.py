"""Runs the eviction policy for each access, and writes the resulting ranks and the policy's history to the index."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kvconnector.eviction import policy
from kvconnector.eviction.history import MOST_MARKS, Mark
from kvconnector.eviction.policy import Now, Ranking, Visit
from kvconnector.local.access import Access, RecordedRanking, Verb
from kvconnector.local.dram.siblings import Entry, Siblings, common_keys
from kvconnector.local.entries import Entries, stretches
from kvconnector.local.index import runs, search, tables
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.tables import column

_MARK_BYTES = 8 * len(Mark._fields)
_MOST_ANCESTORS = 1 << 14
_MOST_GROWING = 4096

# An item is a span of serial numbers, the rank of its first block, and whether a higher rank is kept. The upsert always
# conflicts, so it acts as UPDATE ... FROM, which SQLite lacks before 3.33.
_NEW_RANK = f"{column(2)} + step * (serial - {column(0)}) + min(0, step * (count - 1))"
_SET_RANKS = (
    f"INSERT INTO runs SELECT serial, 0, 0, 0, 0, 0, max({_NEW_RANK}, rank * {column(3)}), 0, 0, 0, 0, 0, 0, 0, "
    f"0, 0, 0, runs.key, NULL, NULL, '', '', '' FROM json_each(:spans) AS item CROSS JOIN runs ON {runs.IN_SPAN} "
    "WHERE true ON CONFLICT (serial) DO UPDATE SET rank = excluded.rank, used = :tick"
)


class RankWriter:
    """Runs the eviction policy `name` for `store`, inside write transactions.

    The policy's history is in the index, shared by all processes. Each process keeps a copy, and reads only what has
    changed.
    """

    def __init__(self, store: Path, name: str) -> None:
        self._store = store
        self._policy = policy.named(name)
        self._siblings = Siblings()
        self._read_at = 0  # this process's copy of the history is complete up to this tick
        self._growing: dict[int, tuple[bytes, RecordedRanking]] = {}  # by request: its last key, and its ranking

    def has_ranked(self, access: Access) -> bool:
        return access.ranked is not None and access.ranked.store == self._store

    def borrow(self, access: Access) -> RecordedRanking | None:
        """Return the ranking of the save that `access` continues with generated blocks, if this process has it.

        It ranks the new blocks just below the earlier ones, so the whole chain need not be ranked again for each.
        """
        last = self._growing.get(access.request_id) if access.saves_output and access.start else None
        return last[1] if last and last[0] == access.blocks.keys[access.start - 1] else None

    def lend(self, access: Access, ranked: RecordedRanking) -> None:
        """Let the save that continues `access` borrow `ranked`."""
        self._growing.pop(access.request_id, None)
        self._growing[access.request_id] = access.blocks.keys[access.end - 1], ranked
        if len(self._growing) > _MOST_GROWING:
            del self._growing[next(iter(self._growing))]

    def rank(self, txn: Transaction, access: Access, capacity: int) -> RecordedRanking:
        """Write new eviction ranks for the stored blocks of `access`, unless that is done, and return the ranking.

        `capacity` is the tier's, in bytes. Raises `Damaged` if the index's clock or history is invalid.
        """
        if access.ranked and self.has_ranked(access):
            return access.ranked
        blocks, tick, now = access.blocks, tables.next_tick(txn), current_time(txn)
        if now.clock >= tick or now.lead >= 1 << 37:
            raise Damaged("the index's clock runs ahead")
        if isinstance(self._policy, policy.Lru):  # the learned policy may have left ranks that lie in the future
            now = now.advanced_towards(_highest_rank(txn), 1)
        batches = (search.find(txn, blocks, places, to_read=False) for places in blocks.batches(np.arange(access.end)))
        stored = [entries for entries in batches if entries]
        # A load may have got its last blocks from the disk. Its eviction ranks are written before those are promoted.
        reach = int(stored[-1].places[-1]) + 1 if stored and access.verb is Verb.LOAD else 0
        entry = self._siblings.entry(txn, access) if access.verb in (Verb.LOAD, Verb.SAVE) else None
        visit = Visit(
            common_keys(access),
            blocks.depths[0],
            access.block_tokens,
            entry.block_bytes if entry else blocks.slot,
            blocks.windowed,
            access.prompt,
            access.found,
            is_load=access.verb is Verb.LOAD,
            is_prefetch=access.verb is Verb.PREFETCH,
            is_awaited=bool(access.hold_seconds),
            served=range(access.start, max(access.start, reach)),
            stored_share=_stored_share(access, stored) if blocks.windowed else 1.0,
        )
        if entry is None:
            ranking = self._policy.rank_as_lru(visit, now)
        else:
            ranking = self._rank_for_all_shards(txn, entry, visit, now, tick, capacity)
            self._siblings.record(txn, access, entry, ranking)
        advance(txn, ranking.now)
        for entries in stored:
            _set_ranks(txn, entries, ranking, tick)
        if (parent := blocks.parent_of(0)) and not blocks.windowed:
            _raise_ancestors(txn, parent, int(ranking.ranks(np.arange(1))[0]) + visit.first, tick)
        access.ranked = RecordedRanking(self._store, tick, replace(ranking, visit=replace(visit, keys=()), marks=()))
        if access.verb is Verb.SAVE:
            self.lend(access, access.ranked)
        return access.ranked

    def _rank_for_all_shards(
        self, txn: Transaction, entry: Entry, visit: Visit, now: Now, tick: int, capacity: int
    ) -> Ranking:
        if ranking := entry.ranking(visit, now):
            self._policy.note(visit)
            return ranking
        self._read_history(txn, tick)
        ranking = self._policy.rank(visit, now, capacity)
        self._write_history(txn, tick, ranking)
        return ranking.above(_highest_rank(txn)) if ranking.overtakes else ranking

    def _read_history(self, txn: Transaction, tick: int) -> None:
        if not isinstance(self._policy, policy.Learned):
            return
        query = "SELECT group_concat(hex(fields), '') FROM marks WHERE tick > :tick"
        content = bytes.fromhex(txn.run(query, tick=self._read_at) or "")
        if len(content) % _MARK_BYTES or len(content) > MOST_MARKS * _MARK_BYTES:
            raise Damaged("the index holds an impossible history")
        if content:
            self._policy.history.put_valid(np.frombuffer(content, dtype="<i8").reshape(-1, len(Mark._fields)), tick)
        self._read_at = tick

    def _write_history(self, txn: Transaction, tick: int, ranking: Ranking) -> None:
        if ranking.marks:
            txn.run(
                "INSERT OR REPLACE INTO marks "
                "SELECT value, :tick, substr(:fields, key * :size + 1, :size) FROM json_each(:slots)",
                slots=[mark.serial % MOST_MARKS for mark in ranking.marks],
                fields=np.array(ranking.marks, dtype="<i8").tobytes(),
                size=_MARK_BYTES,
                tick=tick,
            )


def current_time(txn: Transaction) -> Now:
    return Now(tables.counter(txn, "clock"), tables.counter(txn, "lead"))


def advance(txn: Transaction, now: Now) -> None:
    """Advance the store's eviction clock to `now`. It never goes back."""
    for name, value in zip(Now._fields, now, strict=True):
        if value > tables.counter(txn, name):
            tables.set_counter(txn, name, value)


def _stored_share(access: Access, stored: list[Entries]) -> float:
    """Return the share of the chain's blocks that are in DRAM once `access` has ended, given those `stored` now."""
    before = sum(int(entries.places.searchsorted(access.start)) for entries in stored)
    return max(sum(map(len, stored)), before + access.wanted) / access.end


def _highest_rank(txn: Transaction) -> int:
    highest = txn.numbers("rank", f"SELECT rank FROM runs WHERE {tables.EVICTABLE} ORDER BY rank DESC LIMIT 1")
    return highest[0][0] if highest else 0


def _set_ranks(txn: Transaction, stored: Entries, ranking: Ranking, tick: int) -> None:
    ranks, is_shared, serials = ranking.ranks(stored.places), stored.places < ranking.shared, stored.serials
    step = 1 if ranking.visit.windowed else -1
    alike = (np.diff(serials) == 1) & (np.diff(ranks) == step) & (is_shared[1:] == is_shared[:-1])
    chosen = [
        (int(serials[first]), int(serials[end - 1]) + 1, int(ranks[first]), int(is_shared[first]))
        for first, end in stretches(alike)
    ]
    runs.split(txn, chosen)
    txn.run(_SET_RANKS, spans=chosen, tick=tick)


def _raise_ancestors(txn: Transaction, parent: bytes, root_rank: int, tick: int) -> None:
    """Raise the eviction rank of `parent` and the blocks before it to at least `root_rank` less their depth.

    This is for a call that starts in the middle of a chain, whose earlier blocks must not be evicted before it. In such
    a chain each block is a run.
    """
    txn.run(
        "WITH RECURSIVE up AS (SELECT serial, parent FROM runs WHERE key = :parent UNION ALL "
        "SELECT runs.serial, runs.parent FROM up CROSS JOIN runs ON key = up.parent LIMIT :most) "
        "UPDATE runs SET rank = max(rank, :root - depth), used = :tick WHERE serial IN (SELECT serial FROM up)",
        parent=parent,
        most=_MOST_ANCESTORS,
        root=root_rank,
        tick=tick,
    )
