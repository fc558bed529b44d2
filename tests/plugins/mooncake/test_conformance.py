"""The conformance suite, against a real master and segment."""

import pytest

from kvconnector.testing import BackendConformance
from tests.plugins.mooncake.support import paused, rewrite, stored_names


@pytest.mark.usefixtures("cluster")
class TestMooncake(BackendConformance):
    backend = "mooncake"

    @pytest.fixture
    def damage(self, cluster):
        return lambda: rewrite(stored_names(cluster), "bytes([value[0] ^ 1]) + value[1:]")

    @pytest.fixture
    def outage(self, cluster):
        return lambda: paused(cluster.master.pid)
