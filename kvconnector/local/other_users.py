"""Lets root run the commands on the stores of other users, such as those of the pods on its machine."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from kvconnector.backend import BlockCount, Health, Inventory, Scope, Status
from kvconnector.base.acting import acting_as
from kvconnector.local.capacity import Wish
from kvconnector.local.folder import Folder
from kvconnector.local.inventory import TierInventory


def visible_in(folder: Folder, wish: Wish) -> Sequence[Inventory]:
    """Return this user's tier in `folder`. For root, if it has none there, return those of all other users."""
    own = folder.located()
    others = folder.of_other_users() if folder.audience.user == 0 and not own.path.exists() else {}
    return [_OthersInventory(name, other, wish) for name, other in others.items()] or [TierInventory(own, wish)]


class _OthersInventory(Inventory):
    """Answers with the rights of the folder's owner. So the owner's engines can use each file that this makes."""

    can_remove = True

    def __init__(self, name: str, folder: Folder, wish: Wish) -> None:
        super().__init__(name, folder.path.parent)
        self._inventory = TierInventory(folder, wish)
        self._as_owner = partial(acting_as, folder.audience.user, folder.path.lstat().st_gid)

    def scopes(self, limit: int | None = None) -> list[Scope]:
        with self._as_owner():
            return self._inventory.scopes(limit)

    def holds(self, scope: Scope) -> bool:
        with self._as_owner():
            return self._inventory.holds(scope)

    def capacity(self) -> int | None:
        with self._as_owner():
            return self._inventory.capacity()

    def usage(self) -> list[BlockCount]:
        with self._as_owner():
            return self._inventory.usage()

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        return self._each(self._inventory.verify(drop))

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        with self._as_owner():
            return self._inventory.verify_keys(scope, keys)

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        with self._as_owner():
            return self._inventory.has_successor(scope, depth, parent)

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        return self._each(self._inventory.remove(is_chosen))

    def health(self) -> Health:
        with self._as_owner():
            return self._inventory.health()

    def _samples(self) -> dict[Scope, list[bytes]]:
        with self._as_owner():
            return self._inventory._samples()

    def _each(self, counts: Iterable[BlockCount]) -> Iterator[BlockCount]:
        batches = iter(counts)
        while True:
            with self._as_owner():
                count = next(batches, None)
            if count is None:
                return
            yield count
