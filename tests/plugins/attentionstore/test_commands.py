"""`stats`, `verify` and `explain` with each driver."""

import pytest

from tests.cli import held, put
from tests.cli.conftest import cli
from tests.local import query
from tests.support import Engine, chain
from tests.testing.damage import flip_every_page

__all__ = ["cli"]

EXPLAIN = ("explain", "llama", "--token-ids", [*range(90)], "--json")
WARM_UP = 1  # the block that stays in each namespace


@pytest.fixture
def embedded(store, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "attentionstore")
    monkeypatch.setenv("AS_DRIVER", "embedded")


def counts(report):
    return [(row["tier"], row["blocks"]) for row in report["tiers"]]


@pytest.mark.parametrize("driver", ["sdk", "embedded"])
def test_identities_are_listed_and_explained(cli, request, driver):
    request.getfixturevalue(driver)
    put(chain(3))
    put(chain(1), engine=Engine(dtype="int8"))
    assert sorted(row["dtype"] for row in cli("stats", "--json").json["identities"]) == ["int8", "uint8"]
    report = cli(*EXPLAIN).json
    assert {row["dtype"]: row["prefix"]["by_tier"] for row in report["identities"]} == {
        "uint8": {"attentionstore": 48},
        "int8": {"attentionstore": 16},
    }
    assert report["not_covered"] == []


def test_embedded_driver_counts_its_own_records_only(cli, embedded, monkeypatch):
    put(chain(3))
    put(chain(5), backend="local")
    put(chain(7), namespace="other")
    with monkeypatch.context() as patch:
        patch.setenv("AS_NAMESPACE", "another")
        put(chain(9))
    for command in ("stats", "verify"):
        report = cli(command, "--json").json
        assert (counts(report), report["not_covered"]) == ([("dram", 3 + WARM_UP), ("disk", 3 + WARM_UP)], [])


@pytest.mark.parametrize("order", ["local,attentionstore", "attentionstore,local"])
def test_records_are_counted_once_beside_the_local_backend(cli, embedded, monkeypatch, order):
    put(chain(3), backend=order)
    monkeypatch.setenv("KVC_BACKEND", "local")
    alone = counts(cli("stats", "--json").json)
    monkeypatch.setenv("KVC_BACKEND", order)
    for command in ("stats", "verify"):
        report = cli(command, "--json").json
        assert (counts(report), report["not_covered"]) == (alone, [])


def test_verify_drops_the_embedded_drivers_damaged_records(cli, embedded, store, monkeypatch):
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    put(chain(3))
    flip_every_page(store)
    bad = 3 + WARM_UP + 2  # the catalog's description and slot are damaged too
    assert cli("verify").fails_with(f"{bad} bad blocks")
    assert cli("verify", "--drop", "--json").json["dropped_blocks"] == bad
    assert (cli("verify").status, held(chain(3))) == (0, 0)


def test_inspecting_neither_creates_nor_resizes_the_embedded_drivers_store(cli, embedded, store, monkeypatch):
    commands = [("stats",), ("verify",), EXPLAIN]
    assert [cli(*command).status for command in commands] == [0, 0, 0]
    assert not list(store["dram"].iterdir()) and not store["disk"].exists()
    put(chain(3), dram_size="32m")
    monkeypatch.setenv("KVC_DRAM_SIZE", "16k")
    assert [cli(*command).status for command in commands] == [0, 0, 0]
    assert query(store["dram"], "SELECT value FROM counters WHERE name = 'capacity'") == [(32 << 20,)]
