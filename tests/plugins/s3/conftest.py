import itertools

import pytest

from kvconnector.diagnose import near_miss
from kvconnector.settings import Settings
from kvconnector_s3 import S3Backend
from tests.cli.conftest import cli
from tests.plugins.s3.server import running

__all__ = ["cli"]

_buckets = (f"cache-{number}" for number in itertools.count())


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with running(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def server(store, minio, monkeypatch):
    """Points the environment at a new bucket, behind a proxy without faults."""
    minio.use_bucket(next(_buckets))
    for name, value in {**minio.environment, "KVC_BACKEND": "s3"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(near_miss, "_LONGEST_WAIT", 120)  # or its requests could come after `connect`, and be counted
    minio.proxy.reset()
    yield minio
    minio.proxy.reset()
    minio.remove_bucket()


@pytest.fixture
def proxy(server):
    return server.proxy


@pytest.fixture
def backend(server):
    opened = S3Backend(Settings.load())
    yield opened
    opened.close()
