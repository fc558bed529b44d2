"""Counts what the stores hold, by tier, namespace, tenant, model and scope, for `kvconnector stats`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from kvconnector.backend import Inventory, Scope
from kvconnector.diagnose import scope_names
from kvconnector.diagnose.stores import Coverage, Store
from kvconnector.keys import salts

_Tenant = tuple[str, bytes]  # a namespace, and a salt's digest
_AMOUNTS = ("blocks", "bytes", "pinned_bytes")


@dataclass
class TierUsage:
    """One tier's blocks and bytes by scope. The key None stands for blocks whose scope the store does not record."""

    inventory: Inventory
    capacity: int | None
    blocks: Counter[Scope | None] = field(default_factory=Counter)
    samples: dict[Scope, list[bytes]] = field(default_factory=dict)
    bytes: Counter[Scope | None] = field(default_factory=Counter)
    by_tenant: dict[_Tenant, Counter[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, inventory: Inventory) -> "TierUsage":
        usage = cls(inventory, inventory.capacity())
        for count in inventory.usage():
            usage.blocks[count.scope] += count.blocks
            usage.bytes[count.scope] += count.bytes
            if count.scope and count._salt_digest is not None:
                held = usage.by_tenant.setdefault((count.scope.namespace, count._salt_digest), Counter())
                held.update(blocks=count.blocks, bytes=count.bytes, pinned_bytes=count._pinned_bytes)
        return usage


@dataclass
class Usage:
    """What the stores answered. `listed_in` gives the names of the backends that know each scope."""

    namespace: str
    tiers: list[TierUsage] = field(default_factory=list)
    listed_in: dict[Scope, list[str]] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)

    @classmethod
    def of(cls, stores: Sequence[Store], namespace: str) -> "Usage":
        """Ask every store. Raises `OSError` if none can say anything."""
        usage = cls(namespace)
        for store in stores:
            scopes: set[Scope] = set()
            with usage.coverage.asking(store):
                tiers = [TierUsage.of(inventory) for inventory in store.countable_tiers()]
                usage.tiers += tiers
                scopes |= {scope for tier in tiers for scope in tier.blocks if scope}
            with usage.coverage.asking(store):
                scopes |= store.scopes()
            for scope in scopes:
                usage.listed_in.setdefault(scope, []).append(store.name)
        if not usage.tiers and not usage.listed_in:
            usage.coverage.require_any(stores)
        return usage

    def read_samples(self) -> None:
        """Fill in each tier's `samples` of requests, from which hit rates are estimated."""
        for tier in self.tiers:
            tier.samples = tier.inventory._samples()

    @property
    def scopes(self) -> list[Scope]:
        return sorted(self.listed_in, key=scope_names.order)

    def as_json(self) -> dict[str, Any]:
        scopes = self.scopes
        namespaces: dict[str, list[Scope | None]] = {}
        for scope in [*scopes, *([None] if any(tier.blocks[None] for tier in self.tiers) else [])]:
            namespaces.setdefault(scope.namespace if scope else self.namespace, []).append(scope)
        return {
            "tiers": [
                {
                    "tier": tier.inventory.tier,
                    "folder": tier.inventory.folder and str(tier.inventory.folder),
                    "capacity_bytes": tier.capacity,
                    "blocks": tier.blocks.total(),
                    "bytes": tier.bytes.total(),
                }
                for tier in self.tiers
            ],
            "namespaces": [{"namespace": name, **self._sum(namespaces[name])} for name in sorted(namespaces)],
            "tenants": self._tenants(),
            "models": [
                {"namespace": namespace, "model": model, **self._sum(list(some))}
                for (namespace, model), some in groupby(scopes, lambda scope: scope_names.order(scope)[:2])
            ],
            "identities": [
                scope_names.identity(scope) | self._sum([scope]) | {"backends": self.listed_in[scope]}
                for scope in scopes
            ],
            **self.coverage.as_json(),
        }

    def _tenants(self) -> list[dict[str, Any]]:
        """Return a row for each tenant, largest first, with the tiers that record salts."""
        tiers = {tier.inventory.tier: tier.by_tenant for tier in self.tiers if tier.inventory._knows_salts}
        rows: list[dict[str, Any]] = [
            {"namespace": tenant[0], "salt_digest": salts.shown(tenant[1])}
            | {name: {tier: held.get(tenant, Counter())[name] for tier, held in tiers.items()} for name in _AMOUNTS}
            for tenant in sorted({tenant for held in tiers.values() for tenant in held})
        ]
        return sorted(rows, key=lambda row: -sum(row["bytes"].values()))

    def _sum(self, scopes: Sequence[Scope | None]) -> dict[str, dict[str, int]]:
        """Add up by tier. A tier is left out if its blocks of unknown scope make its share unknown."""
        known = [tier for tier in self.tiers if None in scopes or not tier.blocks[None]]
        return {
            "blocks": {tier.inventory.tier: sum(tier.blocks[scope] for scope in scopes) for tier in known},
            "bytes": {tier.inventory.tier: sum(tier.bytes[scope] for scope in scopes) for tier in known},
        }
