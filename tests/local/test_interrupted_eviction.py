"""A writer deletes a segment before it commits, and may die in between."""

import pytest

from kvconnector.local import inventory
from kvconnector.local.maintenance import Upkeep
from kvconnector.settings import Settings
from tests.local import files
from tests.support import Engine, chain


@pytest.mark.parametrize(("missing", "is_damage"), [(0, False), (1, True)])
def test_a_missing_segment_is_damage_unless_it_was_next_to_go(store, missing, is_damage):
    with (engine := Engine()).connect(dram_size=0, disk_size="4m") as connector:
        engine.save(connector, chain(40))
    files(store["disk"], "segment-*")[missing].unlink()
    (tier,) = inventory.existing(Settings.load(dram_size=0))
    assert any(checked.bad for scope in tier.scopes() for checked in Upkeep(tier).check(scope)) == is_damage
