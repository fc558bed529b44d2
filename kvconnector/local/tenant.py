"""Defines a tenant: a namespace, or one cache salt in it."""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

from kvconnector.base import clock, quota
from kvconnector.keys import salts
from kvconnector.settings import Settings


class Tenant(NamedTuple):
    """A tenant's ids, and the settings of the process that saves for it.

    The index keeps those, because another namespace's process may be the one that writes the blocks to the disk.
    """

    id: int
    namespace: int
    salt_digest: bytes
    namespace_quota: int = quota.NONE  # as from `quota.packed`
    own_quota: int = quota.NONE
    max_age: int = 0  # in the unit of `clock.now`, or 0 for none

    @classmethod
    def of(cls, settings: Settings, salt_digest: bytes) -> Tenant:
        return _tenant(settings.namespace, salt_digest, settings.quota, settings.salt_quota, settings.max_age)

    @classmethod
    def named(cls, namespace: str, salt_digest: bytes) -> Tenant:
        return _tenant(namespace, salt_digest, None, None, None)

    @property
    def has_quota(self) -> bool:
        return self.namespace_quota != quota.NONE or self.own_quota != quota.NONE

    def most_bytes(self, capacity: int) -> int:
        """Return how much of a tier the tenant may hold at best."""
        return min(capacity, quota.in_bytes(self.namespace_quota, capacity), quota.in_bytes(self.own_quota, capacity))

    def oldest(self) -> int:
        """Return the earliest time at which a block that has not expired was computed."""
        return clock.oldest(self.max_age / clock.SECOND) if self.max_age else clock.UNKNOWN


NOBODY = Tenant(0, 0, b"")


@functools.lru_cache(maxsize=4096)
def _tenant(namespace: str, salt_digest: bytes, whole: str | None, each: str | None, max_age: float | None) -> Tenant:
    name = hashlib.sha256(namespace.encode("utf-8", "surrogatepass")).digest()
    number, namespace_number = (
        int.from_bytes(digest[:8], "little", signed=True)
        for digest in (hashlib.sha256(name + salt_digest).digest(), name)
    )
    quotas = quota.packed(whole), quota.packed(each if len(salt_digest) == salts.DIGEST_BYTES else None)
    return Tenant(number, namespace_number, salt_digest, *quotas, int((max_age or 0) * clock.SECOND))
