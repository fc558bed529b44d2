"""The retention suite on each tier of `local`, and on packs."""

import pytest

from tests.tenants import content_of
from tests.tenants.suite import Retention


class Local(Retention):
    knows_salts = True

    @pytest.fixture(autouse=True)
    def content(self, store, monkeypatch):
        monkeypatch.setenv("KVC_DISK_SIZE" if self.tier == "dram" else "KVC_DRAM_SIZE", "0")
        return lambda: content_of(*store.values())


class TestDram(Local):
    tier, is_encrypted = "dram", False


class TestDisk(Local):
    tier = "disk"


class TestPacks(Retention):
    tier, knows_salts = "packs", True

    @pytest.fixture(autouse=True)
    def content(self, store, far, monkeypatch):
        monkeypatch.setenv("KVC_BACKEND", "packs")
        return lambda: b"".join(name.encode() + data for name, data in far.objects.copy().items())
