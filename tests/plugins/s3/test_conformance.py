from contextlib import contextmanager

import pytest

from kvconnector.testing import BackendConformance


@pytest.mark.usefixtures("server")
class TestS3(BackendConformance):
    backend = "s3"

    @pytest.fixture
    def damage(self, server):
        def change_blocks():
            """The headers of these small packs stay sound, so that only the blocks' checksums can tell."""
            for name in server.names():
                pack = bytearray(server.read(name))
                pack[256::64] = bytes(byte ^ 1 for byte in pack[256::64])
                server.write(name, pack)

        return change_blocks

    @pytest.fixture
    def outage(self, server):
        @contextmanager
        def paused():
            server.pause()
            try:
                yield
            finally:
                server.resume()

        return paused
