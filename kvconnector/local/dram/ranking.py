"""Records block accesses, and writes the resulting eviction ranks and the policy's history to the DRAM index."""

from __future__ import annotations

import enum
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvconnector.backend import Request
from kvconnector.eviction import policy
from kvconnector.eviction.history import MOST_MARKS, Mark, key_id
from kvconnector.eviction.policy import Now, Prompt, Ranking, Visit
from kvconnector.local.blocks import Blocks
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged, Transaction

SCHEMA = """
INSERT INTO counters VALUES ('clock', 0), ('lead', 0);
CREATE TABLE marks (slot INTEGER PRIMARY KEY, tick INTEGER NOT NULL, fields BLOB NOT NULL);
CREATE INDEX marks_by_tick ON marks (tick);
"""

_T = TypeVar("_T")
_MOST_DEFERRED_KEYS = 1 << 17
_MARK_BYTES = 8 * len(Mark._fields)


class Verb(enum.Enum):
    """The kind of call that accessed a chain. `WARM_UP` stands for any request that is `transient`."""

    LOAD = enum.auto()
    SAVE = enum.auto()
    PREFETCH = enum.auto()
    WARM_UP = enum.auto()


@dataclass(eq=False)
class Access:
    """One call's access to the first `end` places of a chain.

    Its eviction ranks are computed once, in the first write transaction that handles it.
    """

    blocks: Blocks
    end: int
    block_tokens: int
    prompt: Prompt | None
    verb: Verb
    found: int = 0  # how many leading blocks were already stored
    written: int = 0  # how many DRAM slots the call has been given
    floor: int = 0  # the eviction rank of the last block that the call evicted
    overflowed: bool = False  # DRAM had no room to promote some of its blocks
    ranked: RecordedRanking | None = None
    ended: int = 0  # when the call ended, by `leases.now`

    @classmethod
    def of(cls, request: Request, verb: Verb) -> Access:
        prompt = Prompt(key_id(request.prompt_key), request.prompt_blocks) if request.prompt_key else None
        verb = Verb.WARM_UP if request.transient else verb
        return cls(Blocks.of(request), request.wanted[-1] + 1, request.layout.block_size, prompt, verb, request.start)

    @property
    def request_id(self) -> int:
        """A number that is the same for the prefetch and the load of one engine request, in any process."""
        return self.blocks.scope ^ (self.prompt.id if self.prompt else key_id(self.blocks.keys[0]))


@dataclass(frozen=True)
class RecordedRanking:
    """A ranking that was written to the index of `store` at `tick`."""

    store: Path
    tick: int
    ranking: Ranking


class RankWriter:
    """Runs the eviction policy `name` for `store`, inside write transactions.

    The policy's history is in the index, shared by all processes. Each process keeps a copy, and reads only what has
    changed.
    """

    def __init__(self, store: Path, name: str) -> None:
        self._store = store
        self._policy = policy.named(name)
        self._read_at = 0  # this process's copy of the history is complete up to this tick

    def has_ranked(self, access: Access) -> bool:
        return access.ranked is not None and access.ranked.store == self._store

    def rank(self, txn: Transaction, access: Access, capacity: int) -> RecordedRanking:
        """Write new eviction ranks for the stored blocks of `access`, unless that is done, and return the ranking.

        `capacity` is the tier's, in bytes. Raises `Damaged` if the index's clock or history is invalid.
        """
        if access.ranked and self.has_ranked(access):
            return access.ranked
        blocks, tick = access.blocks, tables.next_tick(txn)
        now = Now(tables.counter(txn, "clock"), tables.counter(txn, "lead"))
        if now.clock >= tick or now.lead >= 1 << 37:
            raise Damaged("the index's clock runs ahead")
        if isinstance(self._policy, policy.Lru):  # the learned policy may have left ranks that lie in the future
            highest = txn.numbers("rank", "SELECT rank FROM blocks WHERE pins = 0 ORDER BY rank DESC LIMIT 1")
            now = now.advanced_towards(highest[0][0], 1) if highest else now
        keys, first = blocks.keys[: access.end], blocks.depths[0]
        visit = Visit(
            keys,
            first,
            access.block_tokens,
            blocks.slot,
            blocks.windowed,
            access.prompt,
            access.found,
            is_load=access.verb is Verb.LOAD,
            is_prefetch=access.verb is Verb.PREFETCH,
        )
        if access.verb not in (Verb.LOAD, Verb.SAVE):
            ranking = self._policy.rank_as_lru(visit, now)
        else:
            self._read_history(txn, tick)
            ranking = self._policy.rank(visit, now, capacity)
            self._write_history(txn, tick, ranking)
        advance(txn, ranking.now)
        for places in blocks.batches(range(access.end)):
            tables.set_ranks(txn, blocks.keys_at(places), ranking.ranks(places), ranking.shared - places[0], tick)
        if (parent := blocks.parent_of(0)) and not blocks.windowed:
            tables.raise_ancestors(txn, parent, ranking.ranks([0])[0] + first, tick)
        access.ranked = RecordedRanking(self._store, tick, ranking)
        return access.ranked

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


def advance(txn: Transaction, now: Now) -> None:
    """Advance the store's eviction clock to `now`. It never goes back."""
    for name, value in zip(Now._fields, now, strict=True):
        if value > tables.counter(txn, name):
            tables.set_counter(txn, name, value)


def append_bounded(accesses: deque[Access], access: Access) -> None:
    """Append `access` to `accesses`, and drop the oldest ones while the queue refers to too many keys."""
    accesses.append(access)
    excess = sum(len(other.blocks.keys) for other in accesses.copy()) - _MOST_DEFERRED_KEYS
    with suppress(IndexError):  # another thread emptied it
        while excess > 0 and len(accesses) > 1:
            excess -= len(accesses.popleft().blocks.keys)


def take_all(waiting: deque[_T]) -> list[_T]:
    """Remove and return the items of `waiting`. Other threads may append to it or empty it meanwhile."""
    taken = []
    with suppress(IndexError):
        for _ in range(len(waiting)):
            taken.append(waiting.popleft())
    return taken
