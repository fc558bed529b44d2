"""Decides whose blocks a write may evict, so that each tenant keeps an equal share, and stays within its quotas.

A tier is divided equally among the active namespaces, and a namespace's part among its active salts. A tenant may use
more while there is room, and only that excess can be evicted for another tenant.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconnector.base import clock, quota
from kvconnector.base.lazy import cached_property
from kvconnector.local.index.database import Transaction
from kvconnector.local.index.run import Run
from kvconnector.local.tenant import Tenant

ACTIVE_SECONDS = 900
"""A tenant that has neither saved nor loaded for this long has no share."""

_ALL = 1 << 62
_FEW, _FRESH_SECONDS = 256, 1.0  # a list of more tenants than this is read again only after so long


@dataclass
class _Namespace:
    active: dict[int, int] = field(default_factory=dict)  # bytes by tenant, largest first
    idle: dict[int, int] = field(default_factory=dict)
    bytes: int = 0  # of the active ones


class _Census:
    """What each tenant holds."""

    def __init__(self, txn: Transaction) -> None:
        self.taken_at, since = time.monotonic(), clock.now() - ACTIVE_SECONDS * clock.SECOND
        self.namespaces: dict[int, _Namespace] = {}
        self.homes: dict[int, _Namespace] = {}
        query = "SELECT * FROM tenants WHERE bytes > 0"
        for size, tenant, namespace, active in reversed(txn.numbers("bytes, id, namespace, active", query)):
            home = self.homes[tenant] = self.namespaces.setdefault(namespace, _Namespace())
            (home.active if active >= since else home.idle)[tenant] = size
            home.bytes += size * (active >= since)
        self.active = {number for number, home in self.namespaces.items() if home.active}
        self.bytes = sum(home.bytes for home in self.namespaces.values())


class Memory:
    """Keeps one store's last census, for when it has so many tenants that counting them at each write would be slow."""

    def __init__(self) -> None:
        self._last: _Census | None = None

    def census(self, txn: Transaction) -> _Census:
        last = self._last
        if not (last and len(last.homes) > _FEW and time.monotonic() < last.taken_at + _FRESH_SECONDS):
            last = self._last = _Census(txn)
        return last


class Protects(enum.Enum):
    """Whose shares hold. A write goes down this list if the excess is all pinned, leased or in parts of a block."""

    SALTS = enum.auto()
    NAMESPACES = enum.auto()
    NOTHING = enum.auto()


class Quota(NamedTuple):
    """How many more bytes one quota allows, which may be negative, and the tenants to evict from for more, in order."""

    room: int
    payers: Iterator[int]


class Shares:
    """The shares during one transaction of `writer`, in a tier of `capacity` bytes. Nothing is read until needed.

    `usable` is how much of the capacity blocks can take, if not all.
    """

    def __init__(self, txn: Transaction, writer: Tenant, capacity: int, memory: Memory, usable: int = 0) -> None:
        self.writer, self.capacity, self._usable = writer, capacity, usable or capacity
        self._txn, self._memory = txn, memory
        self.protects = Protects.SALTS
        self.unlisted_bytes = 0  # what the writer holds besides its runs in the index

    def spare(self, tenant: int) -> int:
        """Return how many of a tenant's bytes the writer may evict."""
        if tenant == self.writer.id or not (home := self._census.homes.get(tenant)) or tenant in home.idle:
            return _ALL
        if self.protects is not Protects.SALTS:
            is_open = home is self._home or self.protects is Protects.NOTHING
            return _ALL if is_open else max(0, home.bytes - self._part)
        excess = home.active[tenant] - self._share_in(home)
        return max(0, excess if home is self._home else min(excess, home.bytes - self._part))

    def note_lost(self, evicted: Iterable[Run]) -> None:
        for run in evicted if "_census" in vars(self) else ():
            if home := self._census.homes.get(run.tenant):
                size, is_active = run.length * run.slot, run.tenant in home.active
                (home.active if is_active else home.idle)[run.tenant] -= size
                home.bytes, self._census.bytes = home.bytes - size * is_active, self._census.bytes - size * is_active

    def donors(self) -> Iterator[int]:
        """Yield the tenants to evict from: the idle ones, and then those that are furthest above their shares."""
        homes = sorted(self._census.namespaces.values(), key=lambda home: -home.bytes)
        yield from (tenant for home in homes for tenant, size in home.idle.items() if size > 0)
        for home in homes:
            if home is self._home or home.bytes > self._part or self.protects is Protects.NOTHING:
                yield from (tenant for tenant in home.active if self.spare(tenant))
        yield self.writer.id

    def owed_bytes(self) -> int:
        """Return how far the writer is below its share. Where no share protects, its namespace must be too."""
        owed = self._share_in(self._home) - self._home.active.get(self.writer.id, 0) - self.unlisted_bytes
        return min(owed, self._part - self._home.bytes) if self.protects is Protects.NOTHING else owed

    def protected_bytes(self, slot: int) -> int:
        """Return about how much of the tier the writer cannot take from others, in blocks of `slot` bytes."""
        others = sum(min(home.bytes, self._part) for home in self._census.namespaces.values() if home is not self._home)
        share = -(-self._share_in(self._home) // slot) * slot
        return others + sum(min(size, share) for tenant, size in self._home.active.items() if tenant != self.writer.id)

    def quotas(self, has_reservations: bool) -> Iterator[Quota]:
        """Yield the writer's own quota and then its namespace's, if it has them. Each is measured as it is yielded."""
        writer = self.writer
        for limit, listed_by, reserved_by, number in (
            (writer.own_quota, "id", "tenant", writer.id),
            (writer.namespace_quota, "namespace", "namespace", writer.namespace),
        ):
            if limit != quota.NONE:
                query = f"SELECT (SELECT total(bytes) FROM tenants WHERE {listed_by} = :id)"
                if has_reservations:
                    query += (
                        f" + (SELECT total(slot * length(positions) / 8) FROM reservations WHERE {reserved_by} = :id)"
                    )
                room = quota.in_bytes(limit, self.capacity) - int(self._txn.run(query, id=number))
                yield Quota(room, iter([writer.id]) if listed_by == "id" else self._payers())

    def _payers(self) -> Iterator[int]:
        """Yield those who make room in the namespace's quota, which its salts share as they would a tier."""
        yield from (tenant for tenant, size in self._home.idle.items() if size > 0)
        yield from filter(self.spare, self._home.active)
        yield self.writer.id
        if self.writer.id not in self._home.active:  # or a new salt could be kept out by excesses of less than a block
            self.protects = Protects.NAMESPACES
            yield from (tenant for tenant, size in self._home.active.items() if size > 0)

    @cached_property
    def _census(self) -> _Census:
        return self._memory.census(self._txn)

    @cached_property
    def _home(self) -> _Namespace:
        return self._census.namespaces.get(self.writer.namespace) or _Namespace()

    @cached_property
    def _part(self) -> int:
        """Each namespace's share."""
        active = self._census.active
        return self._usable // max(1, len(active) + (self.writer.id != 0 and self.writer.namespace not in active))

    def _share_in(self, home: _Namespace) -> int:
        if home is not self._home:
            return self._part // len(home.active)
        room = max(self._part, self._usable - (self._census.bytes - home.bytes))
        room = min(room, quota.in_bytes(self.writer.namespace_quota, self.capacity))
        return room // (len(home.active) + (self.writer.id not in home.active))
