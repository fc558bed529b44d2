import pytest

from tests.cli.conftest import cli
from tests.tenants import content_of
from tests.tenants.suite import Retention

__all__ = ["cli"]


class TestEmbeddedDriver(Retention):
    tier, keeps_warm_up = "attentionstore", True

    @pytest.fixture(autouse=True)
    def content(self, store, monkeypatch):
        monkeypatch.setenv("KVC_BACKEND", "attentionstore")
        monkeypatch.setenv("AS_DRIVER", "embedded")
        monkeypatch.setenv("KVC_DRAM_SIZE", "0")
        return lambda: content_of(*store.values())


class TestSdkDriver(Retention):
    tier, can_expire, can_clear = "attentionstore", False, False

    @pytest.fixture(autouse=True)
    def content(self, sdk, monkeypatch):
        monkeypatch.setenv("AS_DRIVER", "sdk")
        return lambda: content_of(sdk.folder())
