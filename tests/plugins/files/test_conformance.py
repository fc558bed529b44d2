"""The conformance suite, on a plain folder and on a FUSE mount without hard links."""

import shutil
from contextlib import contextmanager

import pytest

from kvconnector.testing import BackendConformance
from tests.plugins.files.server import running


@pytest.fixture(scope="module")
def lasting_mount(tmp_path_factory):
    with running(tmp_path_factory.mktemp("files"), fuse=True) as mount:
        mount.set(has_links=False)
        yield mount


@pytest.mark.usefixtures("folder")
class TestFolder(BackendConformance):
    backend = "files"

    @pytest.fixture
    def damage(self, folder):
        return folder.damage


class TestMount(BackendConformance):
    backend = "files"

    @pytest.fixture(autouse=True)
    def mount(self, lasting_mount, monkeypatch):
        for name, value in lasting_mount.environment.items():
            monkeypatch.setenv(name, value)
        yield lasting_mount
        for store in lasting_mount.data.iterdir():
            shutil.rmtree(store)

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
