"""Has each store check the checksums of all its blocks, for `kvconnector verify`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kvconnector.backend import Inventory, Scope
from kvconnector.diagnose import scope_names
from kvconnector.diagnose.stores import Coverage, Store


class Verification:
    """Verifies the stores. `run` fills `tiers` and `damaged`, which are the rows of the command's JSON."""

    def __init__(self, stores: Sequence[Store], namespace: str) -> None:
        self.coverage = Coverage()
        self.tiers: list[dict[str, Any]] = []
        self.damaged: list[dict[str, Any]] = []
        self._stores, self._namespace = stores, namespace

    @property
    def bad_blocks(self) -> int:
        return sum(row["bad_blocks"] for row in self.tiers)

    def expected_bytes(self) -> int | None:
        """Return how much there is to read, or None where a store cannot say."""
        total = 0
        for store in self._stores:
            with self.coverage.asking(store):
                for inventory in store.countable_tiers():
                    with suppress(NotImplementedError):
                        total += sum(count.bytes for count in inventory.usage())
        return total or None

    def run(self, drop: bool, advance: Callable[[int], None]) -> None:
        """Check every tier that can be checked. Raises `OSError` if none can."""
        for store in self._stores:
            with self.coverage.asking(store):
                for inventory in store.countable_tiers():
                    self._check(inventory, drop, advance)
        if not self.tiers:
            self.coverage.require_any(self._stores)

    def _check(self, inventory: Inventory, drop: bool, advance: Callable[[int], None]) -> None:
        blocks = size = 0
        bad: Counter[Scope | None] = Counter()
        finished = False
        try:
            for count in inventory.verify(drop):
                blocks, size = blocks + count.blocks, size + count.bytes
                bad[count.scope] += count.bad_blocks
                advance(count.bytes)
            finished = True
        finally:  # what was found, and perhaps dropped, before the store failed still counts
            if bad.total() or (finished and (blocks or not inventory.folder or inventory.capacity())):
                self._record(inventory, blocks, size, bad)

    def _record(self, inventory: Inventory, blocks: int, size: int, bad: Counter[Scope | None]) -> None:
        self.tiers.append({"tier": inventory.tier, "blocks": blocks, "bytes": size, "bad_blocks": bad.total()})
        for scope in sorted(+bad, key=lambda scope: scope_names.order(scope) if scope else ()):
            named = scope_names.identity(scope) if scope else {"id": None, "namespace": self._namespace, "model": None}
            self.damaged.append(named | {"tier": inventory.tier, "bad_blocks": bad[scope]})
