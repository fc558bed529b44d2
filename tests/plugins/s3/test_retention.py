import pytest

from tests.tenants.suite import Retention


class TestS3(Retention):
    tier, knows_salts = "s3", True

    @pytest.fixture(autouse=True)
    def content(self, server):
        def read(name):
            try:
                return name.encode() + server.read(name)
            except OSError as error:
                assert "NoSuchKey" in str(error)
                return b""

        return lambda: b"".join(map(read, server.names()))
