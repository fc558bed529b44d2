"""Opens the configured backends for a command, through the public contract alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from kvconnector.backend import Backend, Inventory, Scope, encryption, registry
from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.diagnose import decrypted
from kvconnector.diagnose.guarded_inventory import GuardedInventory, guarding
from kvconnector.dispatch import catalog
from kvconnector.dispatch.guarded_backend import GuardedBackend
from kvconnector.memory.mover import Mover
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import printable
from kvconnector.telemetry.metrics import Metrics


class Store:
    """One of the backends in KVC_BACKEND. It is opened only if a question needs that.

    A question that it cannot answer raises `NotImplementedError`, or `BackendUnavailable` if it did not open.
    """

    def __init__(self, name: str, settings: Settings, stack: ExitStack, peers: Sequence["Store"] = ()) -> None:
        self.name = name
        self._settings, self._stack, self._peers = settings, stack, peers

    @cached_property
    def inventories(self) -> Sequence[Inventory]:
        """The store's tiers, fastest first."""
        return open_inventories(self.name, self._class, self._settings, lambda: self.backend.unguarded())

    @property
    def backend(self) -> GuardedBackend:
        """The backend, open for lookups."""
        if isinstance(self._opened, BackendUnavailable):
            raise self._opened
        return self._opened

    @property
    def uses_catalog(self) -> bool:
        """Whether `scopes` comes from the core's catalog, which can lack a scope that has blocks."""
        return not self._class.lists_scopes

    @property
    def keeps_dates(self) -> bool:
        """Whether its inventories leave expired blocks out of their answers about keys."""
        return self._class._keeps_dates

    def countable_tiers(self) -> Sequence[Inventory]:
        """Return the tiers that `stats` and `verify` report for this store. Raises `NotImplementedError` without any.

        A backend may keep its blocks inside another backend's tiers. If KVC_BACKEND names both, only the backend that
        lists the scopes there reports those tiers, so that no block is counted twice.
        """
        if not self.inventories:
            raise NotImplementedError("it cannot list its blocks, so they cannot be counted or verified")
        taken: set[tuple[str, Path | None]] = set()
        for peer in () if self._class.lists_scopes else self._peers:
            with suppress(BackendUnavailable, NotImplementedError):  # reported when that store is asked
                if peer._class.lists_scopes:
                    taken |= {(tier.tier, tier.folder) for tier in peer.inventories if tier.folder}
        return [tier for tier in self.inventories if (tier.tier, tier.folder) not in taken]

    def scopes(self) -> set[Scope]:
        """Return the scopes that the store lists, or else those of KVC_NAMESPACE in the core's catalog there."""
        if self._class.lists_scopes:
            return {scope for inventory in self.inventories for scope in inventory.scopes()}
        if self.inventories and all(tier.folder and not tier.capacity() for tier in self.inventories):
            return set()  # its folders have no store yet, and opening the backend would create one
        listed = catalog.read(self.backend, self._settings.namespace, self._settings.timeout)
        return {decrypted.as_seen(scope, self.backend.keys) for scope in listed}

    @cached_property
    def _class(self) -> type[Backend]:
        try:
            return registry.backend_class(self.name)
        except ConfigError as error:
            raise BackendUnavailable(str(error)) from error

    @cached_property
    def _opened(self) -> GuardedBackend | BackendUnavailable:
        """A failure is kept, so that a command waits for a dead backend only once."""
        try:
            return self._stack.enter_context(open_backend(self.name, _with_present_sizes(self._settings)))
        except (BackendUnavailable, ConfigError) as error:
            return BackendUnavailable(str(error))


class Coverage:
    """Collects the backends that a command's answer leaves out, each with the reason."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    @contextmanager
    def asking(self, store: Store) -> Iterator[None]:
        """If `store` cannot answer inside this block, record why and go on. Any other failure ends the command."""
        try:
            yield
        except (BackendUnavailable, NotImplementedError) as error:
            self.reasons.setdefault(store.name, printable(error) or "it cannot answer this command")

    def require_any(self, stores: Sequence[Store]) -> None:
        """Raise `OSError` if none of the stores has answered."""
        if all(store.name in self.reasons for store in stores):
            raise OSError("; ".join(f"{name} cannot answer: {reason}" for name, reason in self.reasons.items()))

    def as_json(self) -> dict[str, object]:
        return {"not_covered": list(self.reasons), "not_covered_reasons": self.reasons}

    def sentences(self) -> list[str]:
        return [f"This does not cover {name}: {reason}." for name, reason in self.reasons.items()]


@contextmanager
def open_stores(settings: Settings) -> Iterator[list[Store]]:
    """Yield the backends in KVC_BACKEND, fastest first, and afterwards close those that were opened."""
    with ExitStack() as stack:
        stores: list[Store] = []
        stores += [Store(name, settings, stack, stores) for name in settings.backend.split(",")]
        yield stores


def open_inventories(
    name: str, kind: type[Backend], settings: Settings, opener: Callable[[], Backend]
) -> list[Inventory]:
    """Return the guarded inventories of the backend `name`, whose class is `kind` and which `opener` opens."""
    keys = encryption.keys_of(settings)
    with guarding(name):
        tiers = kind.open_inventories(settings.model_copy(update={"backend": name}), opener)
        return [decrypted.with_keys(GuardedInventory(name, tier), keys) for tier in tiers]


@contextmanager
def open_backend(name: str, settings: Settings) -> Iterator[GuardedBackend]:
    """Open one backend as a scheduler does, with no KV cache. Raises `ConfigError` or `BackendUnavailable`."""
    with closing(Mover()) as mover:
        backend = GuardedBackend(name, settings, mover, Metrics(), lookup_only=True)
        with closing(backend):
            backend.open()
            yield backend


def _with_present_sizes(settings: Settings) -> Settings:
    """Return settings with the `local` store's present sizes, as a backend that uses that store would resize it."""
    with suppress(OSError, ValueError), ExitStack() as stack:
        tiers = Store("local", settings, stack).inventories
        if sizes := {f"{tier.tier}_size": size for tier in tiers if (size := tier.capacity())}:
            return settings.model_copy(update={"dram_size": 0, "disk_size": 0} | sizes)
    return settings
