"""Erases a namespace, one model or one salt from the stores, for `kvconnector clear`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from kvconnector.backend import BlockCount, Inventory
from kvconnector.backend.erasure import Erasure
from kvconnector.base import units
from kvconnector.base.errors import BackendUnavailable
from kvconnector.diagnose.stores import Store
from kvconnector.keys import salts


class Removal:
    """Counts what would be removed. `run` removes it.

    `tiers` can remove exactly the blocks that are meant. `whole` are the other stores, which can at most clear a
    namespace. `finds_only_others` is true if the stores have blocks, and certainly none of that namespace and model.
    """

    def __init__(self, stores: Sequence[Store], erasure: Erasure) -> None:
        self._erasure, self._failures = erasure, dict[str, str]()
        selective = {store: self._tiers_of(store) for store in stores}
        self.tiers = [tier for tiers in selective.values() for tier in tiers]
        self.whole = [store for store in stores if not selective[store]]
        self._stored: dict[Inventory, list[BlockCount]] = {}
        for tier in self.tiers:
            with self._attempt(tier):
                self._stored[tier] = [count for count in tier.usage() if count.blocks]
        stored = [count for counts in self._stored.values() for count in counts]
        covered = [each for each in stored if erasure.covers(each.scope)]
        chosen = [each for each in covered if erasure.salt_digest in (None, each._salt_digest)]
        self.salt_digests = {each._salt_digest.hex() for each in covered if each._salt_digest}
        self.blocks, self.bytes = sum(count.blocks for count in chosen), sum(count.bytes for count in chosen)
        self.finds_only_others = bool(stored and not (covered or self.whole or self._failures))
        # A run that was killed may have removed the blocks, and left their bytes.
        self.finds_only_others &= bool(erasure.is_model) or not any(tier._has_erased(erasure) for tier in self._stored)

    def run(self, advance: Callable[[int], None]) -> tuple[dict[str, int | None], list[str]]:
        """Return the blocks removed from each tier, with None for an unknown number, and the failures' messages."""
        removed: dict[str, int | None] = {}
        counts = {tier: 0 for tier in self._stored if not tier.folder or tier.capacity()}
        here, shared = ([tier for tier in self._stored if bool(tier.folder) is local] for local in (True, False))

        def erase(tiers: Sequence[Inventory]) -> None:
            for tier in tiers:
                with self._attempt(tier):
                    for count in tier._erase(self._erasure):
                        counts[tier] = counts.get(tier, 0) + count.blocks
                        advance(count.blocks)

        # This machine's tiers go first, so that no engine here can copy from them to a shared one. They refuse the
        # blocks until the shared ones are done too.
        with ExitStack() as fences:
            for tiers in (here, shared):
                for tier in tiers:
                    with self._attempt(tier):
                        fences.enter_context(tier._erasing(self._erasure))
                erase(tiers)
            for store in reversed(self.whole):
                if failure := self._clear_namespace(store):
                    self._failures[store.name] = failure
                else:
                    removed[store.name] = None
            erase(shared)  # a load may have copied a block from one into another that had just been cleared
        self.scrub()
        self._note_unknown_salts()
        return {tier.tier: count for tier, count in counts.items()} | removed, list(self._failures.values())

    def scrub(self) -> None:
        """Destroy what the tiers' files still hold of blocks that are no longer stored."""
        for tier in self._stored:
            with self._attempt(tier):
                tier._scrub()

    @contextmanager
    def _attempt(self, tier: Inventory) -> Iterator[None]:
        """Go on with the other tiers if this one fails."""
        try:
            yield
        except OSError as error:
            self._failures.setdefault(tier.tier, _not_cleared(tier.tier, error))

    def _tiers_of(self, store: Store) -> Sequence[Inventory]:
        with suppress(BackendUnavailable, NotImplementedError):  # `_clear_namespace` reports it
            if all(tier._knows_salts if self._erasure.salt_digest else tier.can_remove for tier in store.inventories):
                return store.inventories
        return ()

    def _clear_namespace(self, store: Store) -> str | None:
        """Return what went wrong, if anything did."""
        if self._erasure.salt_digest:
            return (
                f"{store.name} cannot find one salt's blocks, so it still has them: "
                "clear the whole namespace, or let KVC_MAX_AGE expire them"
            )
        try:
            if store.backend.clear():
                return None
        except BackendUnavailable as error:
            return _not_cleared(store.name, error)
        remedy = "use that store's own tools, or move to a new KVC_NAMESPACE"
        return f"the {store.name} backend did not clear the namespace: {remedy}"

    def _note_unknown_salts(self) -> None:
        for tier, counts in self._stored.items() if self._erasure.salt_digest else ():
            ours = (count for count in counts if self._erasure.covers(count.scope))
            if unknown := sum(count.blocks for count in ours if count._salt_digest == salts.UNKNOWN):
                self._failures.setdefault(
                    tier.tier,
                    f"{tier.tier} still has {units.counted(unknown, 'block')} whose salt is not recorded, "
                    "as from SGLang or version 0.1, and some may be this salt's: "
                    "clear their model or the whole namespace",
                )


def _not_cleared(name: str, error: Exception) -> str:
    return f"{name} was not cleared, so run this again once it works ({error})"
