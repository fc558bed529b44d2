"""Keeps each tenant's settings, its bytes and the time of its last use in a tier's index. Triggers count the bytes."""

import time

from kvconnector.base import clock
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.tenant import NOBODY, Tenant

_RECORD = (
    "INSERT INTO tenants VALUES (:id, :namespace, :salt_digest, :namespace_quota, :own_quota, :max_age, :active, 0) "
    "ON CONFLICT (id) DO UPDATE SET namespace_quota = :namespace_quota, own_quota = :own_quota, max_age = :max_age, "
    "active = max(active, :active)"
)
_NOTED_SECONDS = 30.0
_MOST_NOTED = 1 << 14


def record(txn: Transaction, tenant: Tenant, *, is_active: bool = True) -> None:
    txn.run(_RECORD, **tenant._asdict(), active=clock.now() * is_active)


def read(txn: Transaction, number: int) -> Tenant:
    columns = "namespace, namespace_quota, own_quota, max_age, hex(salt)"
    for *numbers, salt in txn.rows(columns, "SELECT * FROM tenants WHERE id = :id", id=number):
        if set(map(type, numbers)) != {int}:
            raise Damaged("the index holds an impossible tenant")
        return Tenant(number, numbers[0], bytes.fromhex(salt), *numbers[1:])
    return NOBODY._replace(id=number)


def prune(txn: Transaction) -> None:
    """Delete the tenants that have no block left."""
    txn.run("DELETE FROM tenants WHERE bytes <= 0")


class Activity:
    """Collects the tenants that use one tier, for a later transaction to record. Any thread may use it."""

    def __init__(self) -> None:
        self._noted: dict[int, float] = {}
        self._waiting: set[int] = set()
        self._pruned_at = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def note(self, tenant: Tenant) -> None:
        if (now := time.monotonic()) >= self._noted.get(tenant.id, 0):
            if len(self._noted) >= _MOST_NOTED:
                self._noted, self._waiting = {}, set()
            self._noted[tenant.id] = now + _NOTED_SECONDS
            self._waiting.add(tenant.id)

    def write(self, txn: Transaction) -> None:
        if self._waiting:
            waiting, self._waiting = self._waiting, set()
            these = "id IN (SELECT value FROM json_each(:ids))"
            txn.run(f"UPDATE tenants SET active = :now WHERE {these}", now=clock.now(), ids=list(waiting.copy()))
            if time.monotonic() > self._pruned_at + _NOTED_SECONDS:
                self._pruned_at = time.monotonic()
                prune(txn)
