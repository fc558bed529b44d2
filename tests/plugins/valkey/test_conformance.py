import functools
import shutil

import pytest

from kvconnector.testing import BackendConformance
from tests.cli import held, put
from tests.plugins.valkey.server import running
from tests.plugins.valkey.support import large, paused
from tests.support import chain, without_notices


class Suite(BackendConformance):
    @pytest.fixture
    def damage(self, servers):
        return servers.damage

    @pytest.fixture
    def outage(self, servers):
        return functools.partial(paused, servers)


class TestOneServer(Suite):
    backend = "valkey"

    @pytest.fixture(autouse=True)
    def servers(self, server):
        return server


class TestCluster(Suite):
    backend = "redis"

    @pytest.fixture(autouse=True)
    def servers(self, cluster):
        return cluster


def test_the_systems_own_server_keeps_blocks_and_answers_the_commands(use, cli, tmp_path):
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    assert program, "run scripts/system-packages.sh"
    with running(tmp_path, program=program) as server:
        use(server)
        put(chain(5))
        with (engine := large()).connect() as connector:
            assert (engine.save(connector, chain(2)).blocks, connector.lookup(chain(3))) == (2, 2)
            assert engine.load(connector, chain(2)).blocks == 2
        assert held(chain(6)) == 5
        assert [row["blocks"] for row in cli("stats", "--json").json["tiers"]] == [7]
        assert [cli(*command).status for command in (["doctor"], ["verify"], ["clear", "--yes"])] == [0, 0, 0]
        assert without_notices(server.names()) == []
