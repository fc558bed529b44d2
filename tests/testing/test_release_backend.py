"""A backend that uses only the first release's names passes the whole suite, and the commands do what they can."""

import pytest

from kvconnector.backend import Inventory
from kvconnector.testing import BackendConformance
from tests.cli import put
from tests.cli.conftest import cli
from tests.support import ROOT, Engine, chain
from tests.testing.broken_backends import Sound
from tests.testing.entry_points import register

__all__ = ["cli"]


@pytest.fixture(autouse=True)
def files(store, monkeypatch, tmp_path):
    (folder := tmp_path / "files").mkdir()
    register(tmp_path, {"files": "tests.testing.broken_backends:Sound"})
    for path in (ROOT, tmp_path):
        monkeypatch.syspath_prepend(path)
    monkeypatch.setenv("FILES_DIR", str(folder))
    monkeypatch.setenv("KVC_BACKEND", "files")


class TestReleaseBackend(BackendConformance):
    backend = "files"


def test_commands_name_its_identities_and_say_that_it_cannot_count(cli):
    put(chain(3))
    put(chain(1), engine=Engine(dtype="int8"))
    report = cli("stats", "--json").json
    assert sorted(row["dtype"] for row in report["identities"]) == ["int8", "uint8"]
    assert (report["tiers"], report["not_covered"]) == ([], ["files"])
    assert "This does not cover files: it cannot list its blocks" in cli("stats").out
    assert cli("verify").fails_with("files cannot answer", "cannot list its blocks")
    explained = cli("explain", "llama", "--token-ids", [*range(90)], "--json").json
    assert sorted(row["prefix"]["by_tier"]["files"] for row in explained["identities"]) == [16, 48]
    assert cli("doctor").status == 0
    assert "everything from files" in cli("clear", "--yes").out


class Raising(Inventory):
    can_remove = True

    def fail(self, *arguments):
        raise KeyError("out\nof order")

    usage = verify = verify_keys = remove = health = fail


def raise_at_once(*arguments):
    raise KeyError("out\nof order")


COMMANDS = [["stats"], ["verify"], ["doctor"], ["clear", "--yes"], ["explain", "llama", "--token-ids", [*range(40)]]]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("opening", [raise_at_once, lambda *_: [Raising("files")]], ids=["opening", "asking"])
def test_an_inventory_that_raises_anything_ends_a_command_with_one_sentence(cli, monkeypatch, opening, command):
    put(chain(2))
    monkeypatch.setattr(Sound, "open_inventories", opening)
    assert cli(*command).fails_with("the files backend failed with KeyError")
