"""Answers the commands' questions about the records of each driver."""

from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import entry_points

from kvconnector.backend import Backend, BlockCount, Inventory, Scope
from kvconnector.settings import Settings
from kvconnector_attentionstore import embedded, staging
from kvconnector_attentionstore.settings import AttentionStoreSettings

# The record size and windowing of the core's claims, catalog and dates, whose sizes docs/format.md gives.
_CORE_RECORDS = {(staging.record_bytes(size), windowed) for size, windowed in ((64, False), (1021, True), (11, True))}
_NO_LISTING = "its blocks cannot be counted or verified, as the AttentionStore SDK has no known call that lists them"


class SdkInventory(Inventory):
    """Says why the SDK driver cannot answer. Its identities still come from the core's catalog."""

    def usage(self) -> Iterable[BlockCount]:
        raise NotImplementedError(_NO_LISTING)

    def verify(self, drop: bool) -> Iterable[BlockCount]:
        raise NotImplementedError(_NO_LISTING)


class EmbeddedInventory(Inventory):
    """The embedded driver's share of one tier of the `local` store, under that tier's own name and folder.

    A record does not say which engine's scope it belongs to, so no count has a scope.
    """

    def __init__(self, local_tier: Inventory, core: Settings, own: AttentionStoreSettings) -> None:
        super().__init__(local_tier.tier, local_tier.folder)
        self._local_tier, self._namespace, self._model = local_tier, core.namespace, embedded.inner_model(own)

    @classmethod
    def of_each_tier(
        cls, core: Settings, own: AttentionStoreSettings, open_backend: Callable[[], Backend]
    ) -> list["EmbeddedInventory"]:
        """Open neither backend, so that no store is created or resized."""
        local = entry_points(group="kvconnector.backends")["local"].load()
        return [cls(tier, core, own) for tier in local.open_inventories(core, open_backend)]

    def capacity(self) -> int | None:
        return self._local_tier.capacity()

    def usage(self) -> Iterator[BlockCount]:
        return self._ours(self._local_tier.usage())

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        return self._ours(self._local_tier.verify(drop), drop)

    def expire(self) -> Iterator[BlockCount]:
        return self._ours(self._local_tier.expire())

    def _ours(self, counts: Iterable[BlockCount], dropping: bool = False) -> Iterator[BlockCount]:
        for count in counts:
            scope = count.scope
            is_ours = scope and scope.namespace == self._namespace and scope.model == self._model
            if scope and is_ours and (count.bad_blocks or not _holds_core_records(scope)):
                yield BlockCount(None, count.blocks, count.bytes, count.bad_blocks)
            elif dropping and count.bad_blocks:  # `local` drops every damaged block in its folder, so report them all
                yield count


def _holds_core_records(scope: Scope) -> bool:
    return (scope.layout.block_bytes, scope.layout.window is not None) in _CORE_RECORDS
