"""Removes a namespace or one model from the stores, for `kvconnector clear`."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from kvconnector.backend import Inventory, Scope
from kvconnector.base.errors import BackendUnavailable
from kvconnector.diagnose import scope_names
from kvconnector.diagnose.stores import Store

_PASSES = 2  # a load may copy a block from a slower tier into one that has just been cleared


class Removal:
    """Counts what would be removed. `run` removes it.

    `tiers` can remove the blocks of single scopes. `whole` are the other stores, which can at most clear a namespace.
    `finds_only_others` is true if the stores have blocks, and certainly none of those asked for.
    """

    def __init__(self, stores: Sequence[Store], namespace: str, model: str | None) -> None:
        self._namespace, self._model = namespace, model
        selective = {store: _removable_tiers(store) for store in stores}
        self.tiers = [tier for tiers in selective.values() for tier in tiers]
        self.whole = [store for store in stores if not selective[store]]
        stored = [count for tier in self.tiers for count in tier.usage() if count.blocks]
        counts = [count for count in stored if self._is_chosen(count.scope)]
        self.finds_only_others = bool(stored and not counts and not self.whole)
        self.blocks, self.bytes = sum(count.blocks for count in counts), sum(count.bytes for count in counts)

    def run(self, advance: Callable[[int], None]) -> tuple[dict[str, int | None], list[str]]:
        """Return the blocks removed from each tier, with None for an unknown number, and the failures' messages."""
        # The slow tiers go first, or an engine would fill the fast ones from them again.
        failures = {store.name: _clear_namespace(store) for store in reversed(self.whole)}
        removed = {tier.tier: 0 for tier in self.tiers if not tier.folder or tier.capacity()}
        for tier in self.tiers * _PASSES:
            for count in tier.remove(self._is_chosen):
                removed[tier.tier] = removed.get(tier.tier, 0) + count.blocks
                advance(count.blocks)
        cleared = dict.fromkeys(store.name for store in self.whole if not failures[store.name])
        return {**removed, **cleared}, [failure for failure in failures.values() if failure]

    def _is_chosen(self, scope: Scope | None) -> bool:
        if scope is None:
            return not self._model
        return scope.namespace == self._namespace and (not self._model or scope_names.is_called(scope, self._model))


def _removable_tiers(store: Store) -> Sequence[Inventory]:
    with suppress(BackendUnavailable, NotImplementedError):  # `_clear_namespace` reports it
        if all(tier.can_remove for tier in store.inventories):
            return store.inventories
    return ()


def _clear_namespace(store: Store) -> str | None:
    """Return what went wrong, if anything did."""
    try:
        if store.backend.clear():
            return None
    except BackendUnavailable as error:
        return f"{store.name} was not cleared, so run this again once it works ({error})"
    remedy = "use that store's own tools, or move to a new KVC_NAMESPACE"
    return f"the {store.name} backend did not clear the namespace: {remedy}"
