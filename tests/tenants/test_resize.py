"""`kvconnector resize`, beside a running engine."""

import threading

import pytest

from kvconnector.local.dram.arena import Arena
from kvconnector.local.dram.scrubbing import Scrubber
from tests.cli import LLAMA, held, put
from tests.local import SLOT, check_arena
from tests.support import Engine, chain, metric
from tests.tenants import allocated, by_tenant
from tests.tenants.test_pins import prompt

MIB = 1 << 20


@pytest.fixture(autouse=True)
def sized(store, monkeypatch):
    monkeypatch.setenv("KVC_EVICTION", "lru")
    put(chain(1), dram_size="4m", disk_size="8m")


def fill(engine, connector, names):
    for name in names:
        assert engine.save(connector, chain(16, name)).blocks == 16


def capacities(cli):
    return [row["capacity_bytes"] for row in cli("stats", "--json").json["tiers"]]


def test_shrinking_gives_the_room_back_and_keeps_the_blocks_that_were_used_last(cli, store):
    with (engine := Engine()).connect(LLAMA) as connector:
        fill(engine, connector, range(1, 31))
    assert "dram: 4.0 MiB is now 1.0 MiB" in cli("resize", "--dram", "1m", "--disk", "2m").out
    assert allocated(store["dram"], "arena") == check_arena(store["dram"]) == MIB
    assert allocated(store["disk"], "segment-*") <= 2 * MIB and capacities(cli) == [MIB, 2 * MIB]
    assert [held(chain(16, name), disk_size=0) for name in (25, 28, 29, 30)] == [0, 16, 16, 16]
    assert cli("verify").status == 0


def test_a_running_engine_follows_both_ways(cli, store):
    with (engine := Engine()).connect(LLAMA, dram_size="4m", disk_size="8m") as connector:
        fill(engine, connector, range(1, 17))
        assert cli("resize", "--dram", "1m", "--disk", "2m").status == 0
        fill(engine, connector, range(17, 40))
        assert allocated(store["dram"], "arena") <= MIB and allocated(store["disk"], "segment-*") <= 2 * MIB
        assert cli("resize", "--dram", "12m", "--disk", "24m").status == 0
        fill(engine, connector, range(40, 80))
        assert all(engine.load(connector, chain(16, name)).by_tier == {"dram": 16} for name in range(40, 80))
    assert by_tenant(cli, "disk", "bytes").total() >= 10 * MIB


def test_calls_during_a_resize_get_right_blocks_and_no_fault(cli, store):
    stop, loaded, errors = threading.Event(), [], []

    def serve():
        try:
            while not stop.is_set():
                engine.save(connector, prefix := chain(16, 1 + len(loaded) % 20))
                loaded.append(engine.load(connector, prefix))
        except AssertionError as error:
            errors.append(error)

    with (engine := Engine()).connect(LLAMA) as connector:
        (thread := threading.Thread(target=serve)).start()
        statuses = {cli("resize", "--dram", size, "--disk", size).status for size in ["2m", "6m", "1m", "5m"] * 3}
        stop.set()
        thread.join()
        assert metric(connector, "backend_faults_total", backend="local", kind="corrupt") == 0
    assert (statuses, errors) == ({0}, []) and any(each.blocks for each in loaded)
    check_arena(store["dram"])


def test_pins_move_with_the_arena_and_set_the_least_size(cli):
    with (engine := Engine()).connect(LLAMA) as connector:
        fill(engine, connector, range(1, 15))
        engine.save(connector, chain(30, 15))
        assert cli("pin", *prompt(30, 15)).status == 0
        for name in range(1, 15):
            engine.load(connector, chain(16, name))
    assert cli("resize", "--dram", "1m").fails_with("pins", "kvconnector unpin")
    assert cli("resize", "--dram", "2m").status == 0
    assert (held(chain(30, 15), disk_size=0), by_tenant(cli, "dram", "pinned_bytes").total()) == (30, 30 * SLOT)


def test_a_size_in_the_environment_that_would_undo_it_is_pointed_out(cli, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "4m")
    assert "Change KVC_DRAM_SIZE too" in cli("resize", "--dram", "2m").out


def test_a_wrong_size_changes_nothing(cli, tmp_path, monkeypatch):
    assert cli("resize").fails_with("--dram")
    assert cli("resize", "--dram", "2m", "--disk", "lots").fails_with("--disk")
    assert cli("resize", "--dram", "64").fails_with("--dram")
    assert capacities(cli) == [4 * MIB, 8 * MIB]
    monkeypatch.setenv("KVC_DISK_DIR", str(tmp_path / "empty"))
    assert cli("resize", "--disk", "2m").fails_with("has no store yet")


@pytest.mark.parametrize("small_one_is_last", [False, True])
@pytest.mark.parametrize("other", [{"namespace": "other"}, {"salt": "other"}], ids=["namespace", "salt"])
def test_shrinking_leaves_a_small_tenant_its_share(cli, other, small_one_is_last):
    small, namespace = chain(20, salt=other.get("salt")), other.get("namespace", "default")
    with (engine := Engine()).connect(LLAMA) as connector:
        fill(engine, connector, range(1, 15) if small_one_is_last else ())
        put(small, namespace=namespace)
        fill(engine, connector, range(1, 15))
    assert cli("resize", "--dram", "2m").status == 0
    assert held(small, namespace=namespace, disk_size=0) == 20 and by_tenant(cli, "dram").total() > 100


def test_another_namespaces_clear_costs_a_resize_no_block(cli, monkeypatch):
    with (engine := Engine()).connect(LLAMA) as connector, engine.connect(namespace="other") as other:
        fill(engine, connector, range(1, 15))
        monkeypatch.setattr(Scrubber, "run", lambda _: None)  # it would wait for the resize, which waits for it
        put_bytes, cleared = Arena.put_bytes, []
        monkeypatch.setattr(
            Arena, "put_bytes", lambda *move: (cleared or cleared.append(other.clear()), put_bytes(*move))
        )
        assert (cli("resize", "--dram", "2m").status, cleared) == (0, [True])
    assert held(chain(16, 14), disk_size=0) == 16
