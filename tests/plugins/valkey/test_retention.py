import pytest

from tests.tenants.suite import Retention


class TestValkey(Retention):
    tier = "valkey"

    @pytest.fixture(autouse=True)
    def content(self, server):
        return lambda: b"".join(name.encode() + (server.client.get(name) or b"") for name in server.names())
