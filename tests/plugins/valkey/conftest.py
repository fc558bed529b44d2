import pytest

from tests.cli.conftest import cli
from tests.plugins.valkey.server import running

__all__ = ["cli"]


@pytest.fixture
def use(store, monkeypatch):
    """Gives a function that points this process and its children at a server or cluster."""

    def use(servers):
        for name, value in {**servers.environment, "KVC_BACKEND": "valkey"}.items():
            monkeypatch.setenv(name, value)
        return servers

    return use


@pytest.fixture
def server(use, tmp_path):
    with running(tmp_path / "server") as server:
        yield use(server)


@pytest.fixture(scope="session")
def lasting_cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("cluster"), nodes=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(use, lasting_cluster):
    """An empty cluster of three primaries, which is shared because it takes seconds to form."""
    lasting_cluster.wait_until_whole()
    lasting_cluster.flush()
    lasting_cluster.limit(None)
    return use(lasting_cluster)
