"""A writer deletes a segment before it commits, and may die in between."""

import pytest

from kvconnector.local.capacity import Wish
from kvconnector.local.folder import Folder
from kvconnector.local.inventory import TierInventory
from kvconnector.settings import Settings
from tests.local import files
from tests.support import Engine, chain


@pytest.mark.parametrize(("missing", "is_damage"), [(0, False), (1, True)])
def test_a_missing_segment_is_damage_unless_it_was_next_to_go(store, missing, is_damage):
    with (engine := Engine()).connect(dram_size=0, disk_size="4m") as connector:
        engine.save(connector, chain(40))
    files(store["disk"], "segment-*")[missing].unlink()
    assert (
        any(count.bad_blocks for count in TierInventory(Folder.of(Settings.load(), "disk"), Wish()).verify(False))
        == is_damage
    )
