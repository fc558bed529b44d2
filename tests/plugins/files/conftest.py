import tempfile
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.plugins.files.server import running


@pytest.fixture
def base():
    """A folder that other users can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="kvconnector-test-") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def _serve(base, monkeypatch, **options):
    with running(base, **options) as server:
        for name, value in {**server.environment, "KVC_BACKEND": "files"}.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def folder(base, monkeypatch):
    yield from _serve(base, monkeypatch)


@pytest.fixture
def mount(base, monkeypatch):
    yield from _serve(base, monkeypatch, fuse=True)
