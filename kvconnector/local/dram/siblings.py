"""Lets the shards of one request share its eviction ranks, so that all of them lose the same blocks.

A prefix hits only as far as every shard has it. So the first shard to rank a call runs the policy, for the bytes of all
shards together, and leaves the result in the index. The same call on the others, in any process, takes that result.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from kvconnector.eviction.history import KEY_BYTES, key_id
from kvconnector.eviction.policy import Now, Ranking, Visit
from kvconnector.local.access import Access, Verb
from kvconnector.local.dram import leases
from kvconnector.local.index.database import Transaction

_SLOTS = 4096
_LONGEST_LAG = 30_000  # milliseconds between the first shard's call and the last one's
_RECENT_CALLS = 8  # of this process, whose entries tell how many bytes all shards have for a block
_MOST_FAMILIES = 64
_LARGEST_BONUS = 1 << 30
_LIST = "json(CASE WHEN json_valid({0}) THEN {0} END)"
_COLUMNS = f"call, at, {_LIST.format('scopes')}, bytes, {_LIST.format('ranking')}, most"
_ENTRY = (
    "SELECT call, at, scopes, bytes, ranking, (SELECT max(bytes) FROM siblings "
    "WHERE slot IN (SELECT value FROM json_each(:recent)) AND family = :family) AS most "
    "FROM (SELECT 1) LEFT JOIN siblings ON slot = :slot"
)


def common_keys(access: Access) -> list[bytes]:
    """Return a short key for each block of `access`. It is the same on all shards, and differs between models."""
    keys = np.frombuffer(b"".join(access.prefix_keys[: access.end]), "<i8")[:: len(access.prefix_keys[0]) // KEY_BYTES]
    return list((keys ^ access.family).view(f"V{KEY_BYTES}").tolist())


@dataclass(frozen=True)
class Entry:
    """What the index has for one call. `ranks` is empty unless another shard has ranked it."""

    call: int
    block_bytes: int  # on all shards together, as far as that is known
    scopes: list[int]  # those that have made the call
    scopes_bytes: int
    ranks: list[int]  # `shared` and `horizon`, the ends of the stretches, and then the time of each

    def ranking(self, visit: Visit, now: Now) -> Ranking | None:
        """Return the ranking that gives `visit` the other shard's ranks, or None if there are no valid ones."""
        count, odd = divmod(len(self.ranks) - 2, 2)
        if count < 1 or odd or not all(type(number) is int and 0 <= number < 1 << 38 for number in self.ranks):
            return None
        (shared, horizon), ends = self.ranks[:2], self.ranks[2 : 2 + count]
        bonuses = [time - sum(now) for time in self.ranks[2 + count :]]
        is_valid = ends == sorted(ends) and max(horizon, *bonuses) < _LARGEST_BONUS
        return Ranking(visit, now, ends, bonuses, shared, horizon=horizon) if is_valid else None


class Siblings:
    """Reads and writes the table `siblings`, a ring with an entry for each recent load and save."""

    def __init__(self) -> None:
        self._recent: dict[int, deque[int]] = {}  # by family: the slots of this process's latest calls

    def entry(self, txn: Transaction, access: Access) -> Entry:
        # The shards rank generated blocks at different moments, so those belong to the save of the prompt's end.
        in_prompt = max(1, access.prompt.blocks - access.blocks.depths[0]) if access.prompt else access.end
        call = key_id(access.prefix_keys[min(access.end, in_prompt) - 1]) ^ access.family ^ (access.verb is Verb.LOAD)
        if len(self._recent) > _MOST_FAMILIES:
            self._recent.clear()
        recent = self._recent.setdefault(access.family, deque(maxlen=_RECENT_CALLS))
        ((stored, at, scopes, size, ranks, most),) = txn.rows(
            _COLUMNS,
            _ENTRY,
            family=access.family,
            recent=list(recent),
            slot=call % _SLOTS,
        )
        recent.append(call % _SLOTS)
        own = access.blocks.slot
        block_bytes = most if type(most) is int and own < most < 1 << 48 else own
        is_sound = stored == call and type(at) is type(size) is int and type(scopes) is type(ranks) is list
        # A shard that is listed already has come again, for another request with the same prompt.
        if is_sound and 0 < size < 1 << 48 and access.blocks.scope not in scopes and leases.now() - at < _LONGEST_LAG:
            return Entry(call, max(block_bytes, size + own), scopes, size, ranks)
        return Entry(call, block_bytes, [], 0, [])

    def record(self, txn: Transaction, access: Access, entry: Entry, ranking: Ranking) -> None:
        times = [sum(ranking.now) + bonus for bonus in ranking.bonuses]
        txn.run(
            "INSERT OR REPLACE INTO siblings VALUES (:slot, :call, :family, :at, :scopes, :bytes, :ranking)",
            slot=entry.call % _SLOTS,
            call=entry.call,
            family=access.family,
            at=leases.now(),
            scopes=[*entry.scopes, access.blocks.scope],
            bytes=entry.scopes_bytes + access.blocks.slot,
            ranking=[ranking.shared, ranking.horizon, *ranking.ends, *times],
        )
