import os

import pytest
from pydantic import SecretStr
from pydantic_settings import SettingsConfigDict

from kvconnector.backend import Backend
from kvconnector.base import mounts
from kvconnector.local.index import database, queries
from kvconnector.memory import kernel
from kvconnector.settings import EnvSettings, Settings
from tests.cli import put
from tests.local import SLOT
from tests.plugins.attentionstore.fixtures import sdk
from tests.support import Engine, chain, spawn
from tests.testing.entry_points import register

__all__ = ["sdk"]


class VaultSettings(EnvSettings):
    model_config = SettingsConfigDict(env_prefix="VAULT_")
    url: str = ""
    api_key: int = 0
    phrase: SecretStr | None = None


class Vault(Backend):
    lookup = load = save = None

    def __init__(self, settings):
        raise ConnectionRefusedError(f"{VaultSettings.read(settings).url} refused")


def origins(outcome):
    return {row["name"]: (row["value"], row["source"]) for row in outcome.json["settings"]}


def problems(outcome, severity):
    return "\n".join(row["message"] for row in outcome.json["problems"] if row["severity"] == severity)


def test_doctor_shows_each_setting_and_its_source_the_plugins_the_room_and_a_round_trip(cli, monkeypatch, tmp_path):
    put(chain(3), dram_size="32m")
    (tmp_path / "env").write_text("KVC_TIMEOUT=30\nkvc_role=Decode\nKVC_NAMESPACE=filed\nKVC_DISK_SIZE=16m\n")
    given = {"KVC_ENV_FILE": str(tmp_path / "env"), "KVC_NAMESPACE": "set", "KVC_TIMEOUT": " ", "KVC_DRAMSIZE": "1"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    outcome = cli("doctor", "--json")
    report, found = outcome.json, origins(outcome)
    assert outcome.status == 0
    assert found.keys() == {f"KVC_{name.upper()}" for name in Settings.model_fields}
    assert [found[f"KVC_{name}"] for name in ("NAMESPACE", "TIMEOUT", "ROLE", "DISK_SIZE", "BACKEND")] == [
        ("set", "environment"),
        (30, "env_file"),
        ("decode", "env_file"),
        (16 << 20, "env_file"),
        ("local", "default"),
    ]
    assert {"local", "mooncake"} <= {row["name"] for row in report["backends"]}
    assert {row["name"]: row["version"] for row in report["engines"]}["transformers"].startswith("5")
    assert report["kernel"] == kernel.best().name
    assert [(row["bytes"], row["capacity_bytes"]) for row in report["tiers"]] == [
        (3 * SLOT, 32 << 20),
        (3 * SLOT, 16 << 20),
    ]
    assert [row["tier"] for row in report["round_trips"] if row["load_seconds"] > 0 and row["removed"]] == [
        "dram",
        "disk",
    ]
    assert "the nearest is KVC_DRAM_SIZE" in problems(outcome, "warning")
    assert "KVC_DISK_SIZE shrinks the disk tier" in problems(outcome, "warning")
    assert "Warning: KVC_DRAMSIZE is not a setting" in cli("doctor").out


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"KVC_DRAM_SIZE": "lots"}, ["KVC_DRAM_SIZE='lots'", "4GB"]),
        ({"KVC_BACKEND": "local,redsi"}, ["'redsi'", "installed backends are"]),
        ({"KVC_ENV_FILE": "/nowhere/env"}, ["KVC_ENV_FILE", "cannot be read"]),
        ({"KVC_DISK_DIR": "/dev/null/disk"}, ["set KVC_DISK_DIR"]),
        ({"KVC_LOCK_FILE": "/nowhere/lock"}, ["KVC_LOCK_FILE", "another path"]),
        ({"KVC_DRAM_SIZE": "0", "KVC_DISK_SIZE": "0"}, ["both 0"]),
        ({"KVC_BACKEND": "attentionstore", "AS_DRIVER": "magic"}, ["AS_DRIVER='magic'", "'embedded'"]),
    ],
)
def test_doctor_still_reports_when_a_setting_is_bad(cli, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    outcome = cli("doctor", "--json")
    assert outcome.fails_with(*words)
    for name, value in variables.items():
        shown, source = origins(outcome)[name]
        assert (str(shown), source) == (value, "environment")
    assert "KVC_TIMEOUT" in (as_text := cli("doctor")).out and as_text.fails_with(*words)


def test_doctor_explains_a_backend_that_is_down_and_hides_its_passwords(cli, monkeypatch, tmp_path):
    register(tmp_path, {"vault": f"{__name__}:Vault"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KVC_BACKEND", "vault,local")
    monkeypatch.setenv("VAULT_URL", "vault://me:hunter2@localhost")
    monkeypatch.setenv("VAULT_PHRASE", "hunter2")
    down = cli("doctor", "--json")
    assert down.fails_with("vault backend is unavailable", "me:***@localhost refused", "out of KVC_BACKEND")
    assert origins(down)["VAULT_URL"] == ("vault://me:***@localhost", "environment")
    assert [trip["tier"] for trip in down.json["round_trips"]] == ["dram", "disk"]
    monkeypatch.setenv("VAULT_API_KEY", "hunter2")
    bad = cli("doctor")
    assert bad.fails_with("VAULT_API_KEY=*** is not valid")
    assert "hunter2" not in repr([down, bad])


def test_doctor_says_when_a_backend_cannot_remove_its_block(cli, sdk, monkeypatch):
    monkeypatch.setenv("ENABLE_EP_DP_IN_FD", "0")
    outcome = cli("doctor", "--json")
    assert [(trip["tier"], trip["removed"]) for trip in outcome.json["round_trips"]] == [("attentionstore", False)]
    assert origins(outcome)["ENABLE_EP_DP_IN_FD"] == (False, "environment")
    assert origins(outcome)["AS_NAMESPACE"] == ("default_ns", "default")


def test_a_backend_that_keeps_its_blocks_in_the_embedded_store_gets_a_scratch_one(cli, store, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "attentionstore")
    monkeypatch.setenv("AS_DRIVER", "embedded")
    assert len(cli("doctor", "--json").json["round_trips"]) == 1
    assert not list(store["dram"].iterdir()) and not store["disk"].exists()


def test_doctor_warns_of_what_costs_hits_or_speed(cli, store, monkeypatch):
    monkeypatch.setenv("KVC_DISK_DIR", str(store["dram"]))
    monkeypatch.setenv("KVC_DRAM_SIZE", "900T")
    monkeypatch.setattr(kernel, "best", lambda: kernel.PORTABLE)
    outcome = cli("doctor", "--json")
    assert outcome.status == 0
    for words in ("will not survive a reboot", "--shm-size", "of memory: lower KVC_DRAM_SIZE", "install a C compiler"):
        assert words in problems(outcome, "warning")
    monkeypatch.setattr(mounts, "kind_of", lambda _: "nfs4")
    assert "on nfs4, where its index is not safe" in cli("doctor").out


def test_doctor_prints_each_error_once(cli, monkeypatch):
    monkeypatch.setenv("KVC_TIMEOUT", "soon")
    monkeypatch.setenv("KVC_BACKEND", "nowhere")
    outcome = cli("doctor")
    assert [(outcome.out + outcome.err).count(words) for words in ("is not valid", "'nowhere'")] == [1, 1]


def test_a_small_store_on_a_roomy_disk_is_not_blamed_on_the_disk(cli):
    Engine().connect(disk_size="8m").close()
    warning = problems(cli("doctor", "--json"), "warning")
    assert "an earlier process gave it that size: set KVC_DISK_SIZE" in warning and "free some space" not in warning


def test_doctor_and_engines_name_the_stopped_process_that_holds_the_lock(cli, store, monkeypatch, caplog):
    monkeypatch.setattr(queries, "LOCK_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(database, "_STALL_SECONDS", 0.05)
    code = """
        import signal, sqlite3
        index = sqlite3.connect(next(Path(sys.argv[1]).rglob("index.db")), 60, isolation_level=None)
        index.execute("BEGIN IMMEDIATE")
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    with (engine := Engine()).connect(disk_size=0) as connector, spawn(code, store["dram"]) as holder:
        try:
            os.waitpid(holder.pid, os.WUNTRACED)
            assert cli("doctor").fails_with(f"process {holder.pid} (python", ", stopped) holds the lock")
            engine.save(connector, chain(1))
            assert f"process {holder.pid} (python" in caplog.text
        finally:
            holder.kill()
