import json

from tests.cli import held, put
from tests.cli.conftest import cli
from tests.support import chain

__all__ = ["cli"]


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
