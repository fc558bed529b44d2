"""Lets root run the commands on the stores of other users, such as those of the pods on its machine."""

from collections.abc import Sequence
from functools import partial

from kvconnector.backend import Inventory
from kvconnector.backend.inventory_wrapper import InventoryWrapper
from kvconnector.base.acting import acting_as
from kvconnector.local.folder import Folder
from kvconnector.local.inventory import TierInventory
from kvconnector.settings import Settings


def visible_in(folder: Folder, settings: Settings) -> Sequence[Inventory]:
    """Return this user's tier in `folder`. For root, if it has none there, return those of all other users."""
    own = folder.located()
    others = folder.of_other_users() if folder.audience.user == 0 and not own.path.exists() else {}
    return [_as_its_owner(name, other, settings) for name, other in others.items()] or [TierInventory(own, settings)]


def _as_its_owner(name: str, folder: Folder, settings: Settings) -> Inventory:
    """Answer with the rights of the folder's owner. So the owner's engines can use each file that this makes."""
    as_owner = partial(acting_as, folder.audience.user, folder.path.lstat().st_gid)
    inventory = InventoryWrapper(TierInventory(folder, settings), as_owner)
    inventory.tier, inventory.folder = name, folder.path.parent
    return inventory
