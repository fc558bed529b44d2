import pytest

import kvconnector as kvc
from kvconnector.backend import BlockCount, Inventory, Scope
from kvconnector.diagnose.guarded_inventory import GuardedInventory
from kvconnector.dispatch import catalog
from tests.support import Engine


def scope(model):
    return Scope("default", model, None, Engine().cache.layout)


def test_the_cores_own_blocks_are_not_shown_as_a_model_unless_they_are_damaged():
    own, users = scope(catalog.MODEL), scope(kvc.ModelIdentity("catalog", name="a user's model"))
    counts = [BlockCount(own, 2, 20), BlockCount(users, 6, 60), BlockCount(own, 1, 10, bad_blocks=1)]

    class Counting(Inventory):
        def usage(self):
            return counts

    assert list(GuardedInventory("tiny", Counting("tiny")).usage()) == counts[1:]


def test_a_store_that_cannot_be_reached_is_unavailable():
    class Down(Inventory):
        def usage(self):
            raise ConnectionRefusedError(111, "Connection refused")

    with pytest.raises(kvc.BackendUnavailable, match="Connection refused"):
        list(GuardedInventory("tiny", Down("tiny")).usage())
