"""The embedded store passes the conformance suite with each of its tiers, and with both."""

import pytest

from kvconnector.testing import BackendConformance
from tests.testing.damage import flip_every_page


class OneTier(BackendConformance):
    backend = "local"

    @pytest.fixture(autouse=True)
    def one_tier(self, store, monkeypatch):
        monkeypatch.setenv(self.off, "0")

    @pytest.fixture
    def damage(self, store):
        return lambda: flip_every_page(store)


class TestDramOnly(OneTier):
    off = "KVC_DISK_SIZE"


class TestDiskOnly(OneTier):
    off = "KVC_DRAM_SIZE"


class TestBothTiers(BackendConformance):
    """Has no `damage`: a good copy may be on its way to the disk at that moment."""

    backend = "local"
