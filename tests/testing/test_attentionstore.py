"""The attentionstore backend passes the conformance suite with each of its drivers."""

from contextlib import contextmanager

import pytest

from kvconnector.testing import BackendConformance
from tests.plugins.attentionstore.fixtures import flip_a_bit
from tests.testing.damage import flip_every_page


class TestEmbeddedDriver(BackendConformance):
    backend = "attentionstore"

    @pytest.fixture(autouse=True)
    def driver(self, store, monkeypatch):
        monkeypatch.setenv("AS_DRIVER", "embedded")
        monkeypatch.setenv("KVC_DISK_SIZE", "0")

    @pytest.fixture
    def damage(self, store):
        return lambda: flip_every_page(store)


class TestSdkDriver(BackendConformance):
    backend = "attentionstore"

    @pytest.fixture(autouse=True)
    def driver(self, sdk, monkeypatch):
        monkeypatch.setenv("AS_DRIVER", "sdk")

    @pytest.fixture
    def damage(self, sdk):
        return lambda: [flip_a_bit(file) for file in sdk.folder().glob("*.block")]

    @pytest.fixture
    def outage(self, sdk):
        @contextmanager
        def stopped():
            (sdk.folder() / "down").touch()
            yield
            (sdk.folder() / "down").unlink()

        return stopped
