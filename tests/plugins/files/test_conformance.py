"""The conformance suite, on a plain folder and on a FUSE mount without hard links."""

from contextlib import contextmanager

import pytest

from kvconnector.testing import BackendConformance


@pytest.mark.usefixtures("folder")
class TestFolder(BackendConformance):
    backend = "files"

    @pytest.fixture
    def damage(self, folder):
        return folder.damage


class TestMount(BackendConformance):
    backend = "files"

    @pytest.fixture(autouse=True)
    def without_links(self, mount):
        mount.set(has_links=False)

    @pytest.fixture
    def damage(self, mount):
        return mount.damage

    @pytest.fixture
    def outage(self, mount):
        @contextmanager
        def paused():
            mount.pause()
            try:
                yield
            finally:
                mount.resume()

        return paused
