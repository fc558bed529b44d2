import json
import socket

import pytest

from kvconnector import ConfigError
from kvconnector.backend import Scope
from kvconnector.settings import Settings
from kvconnector_mooncake.settings import MooncakeSettings
from tests.cli import LLAMA, held, put
from tests.cli.conftest import cli
from tests.plugins.mooncake.support import rewrite, stored_names
from tests.support import Engine, chain

__all__ = ["cli"]

EXPLAIN = ("explain", "llama", "--token-ids", [*range(90)], "--json")


def test_doctor_and_clear_reach_the_store_and_explain_a_dead_master(cli, cluster, monkeypatch, tmp_path):
    for namespace in "ab":
        put(chain(2), namespace=namespace)
    (tmp_path / "mooncake.json").write_text(json.dumps({"tenant_id": "default"}))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    report = cli("doctor", "--json").json
    sources = {row["name"]: row["source"] for row in report["settings"]}
    assert (sources["MOONCAKE_MASTER"], sources["MOONCAKE_TENANT_ID"]) == ("environment", "config_file")
    assert [(trip["tier"], trip["removed"]) for trip in report["round_trips"]] == [("mooncake", True)]
    assert "everything from mooncake" in cli("clear", "--namespace", "a", "--yes").out
    assert [held(chain(2), namespace=namespace) for namespace in "ab"] == [0, 2]
    cluster.master.kill()
    cluster.master.wait()
    assert cli("doctor").fails_with("mooncake backend is unavailable", "start mooncake_master")
    assert cli("clear", "--yes").fails_with("mooncake was not cleared")


def test_stats_verify_and_explain_work_with_mooncake_alone(cli, cluster):
    put(chain(300), engine=Engine(300, 1, 100, dtype="int8"))  # more than one query to the master holds
    put(chain(2), namespace="other")
    before = stored_names(cluster)
    put(chain(4))
    report = cli("stats", "--json").json
    assert [(row["tier"], row["blocks"], row["bytes"]) for row in report["tiers"]] == [
        ("mooncake", 304, 300 * 116 + 4 * 16400)
    ]
    assert (sorted(row["dtype"] for row in report["identities"]), report["not_covered"]) == (["int8", "uint8"], [])
    assert "Every block is intact" in cli("verify").out
    assert "same weights, but int8 there and uint8 here" in cli("explain", "llama").out

    scope = Scope("default", LLAMA, None, Engine().cache.layout)
    (victim,) = (name for name in stored_names(cluster) - before if scope.stored_keys(chain(4).keys)[2].hex() in name)
    rewrite([victim], "bytes([value[0] ^ 1]) + value[1:]")
    prefixes = {row["dtype"]: row["prefix"] for row in cli(*EXPLAIN).json["identities"]}
    assert (prefixes["uint8"]["reason"], prefixes["uint8"]["by_tier"]) == ("corrupt", {"mooncake": 32})
    assert prefixes["int8"]["by_tier"] == {"mooncake": 80}
    everything = stored_names(cluster)
    assert cli("verify").fails_with("1 bad block,", "--drop")
    assert cli("verify", "--drop", "--json").json["dropped_blocks"] == 1
    assert stored_names(cluster) == everything - {victim}


def test_without_the_masters_http_server_only_counting_fails(cli, start_cluster, monkeypatch):
    another = start_cluster("64MB").environment["MOONCAKE_MASTER_METRICS_PORT"]
    start_cluster("64MB")
    put(chain(3))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for port, cause in [(another, "belongs to another master"), (closed.getsockname()[1], "Connection refused")]:
            monkeypatch.setenv("MOONCAKE_MASTER_METRICS_PORT", str(port))
            assert cli("verify").fails_with("mooncake cannot answer", f"127.0.0.1:{port}", cause, "METRICS_PORT")
        report = cli("stats", "--json").json
        assert ([row["model"] for row in report["identities"]], report["not_covered"]) == (["llama"], ["mooncake"])
        assert cli(*EXPLAIN).json["identities"][0]["prefix"]["by_tier"] == {"mooncake": 48}


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, ("127.0.0.1", 9003)),
        ({"MASTER": "[::1]:7", "MASTER_METRICS_PORT": "8"}, ("::1", 8)),
        ({"MASTER": "etcd://a:2379"}, None),
        ({"MASTER": "etcd://a:2379", "MASTER_METRICS_HOST": "b"}, ("b", 9003)),
    ],
)
def test_the_http_address_follows_from_the_master_unless_it_is_set(monkeypatch, variables, address):
    for name, value in variables.items():
        monkeypatch.setenv(f"MOONCAKE_{name}", value)
    assert MooncakeSettings.read(Settings.load()).metrics_address() == address


@pytest.mark.parametrize(("name", "value"), [("HOST", "a:1"), ("HOST", "http://a"), ("PORT", "0"), ("PORT", "x")])
def test_a_bad_http_address_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(f"MOONCAKE_MASTER_METRICS_{name}", value)
    with pytest.raises(ConfigError, match=f"MOONCAKE_MASTER_METRICS_{name}"):
        MooncakeSettings.read(Settings.load())
