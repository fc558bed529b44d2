import sqlite3
import threading
from contextlib import closing

import pytest

import kvconnector as kvc
from kvconnector.local.dram import leases
from kvconnector.local.dram.store import Dram
from kvconnector.local.prefetch import Prefetcher
from tests.local import SLOT, files, query
from tests.support import MODEL, Engine, chain, eventually, metric, spawn

CAPS = {"dram_size": 32 * SLOT, "disk_size": 0, "eviction": "lru", "prefetch_timeout": 600}


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def connector(engine):
    with engine.connect(**CAPS) as connector:
        engine.save(connector, chain(8))
        yield connector


@pytest.fixture
def await_leases(store):
    """Waits until the blocks' lease counts add up to a number."""
    return lambda count: eventually(lambda: query(store["dram"], "SELECT total(leases) FROM blocks") == [(count,)])


def flood(engine, connector, name):
    """Save as much as the store holds, and return what is left of the queued request."""
    engine.save(connector, chain(32, name))
    return connector.lookup(chain(8))


def test_a_prefetch_brings_blocks_up_from_the_disk_and_keeps_them(engine, await_leases):
    with engine.connect(dram_size=0) as connector:
        engine.save(connector, chain(9))
    with engine.connect(dram_size=32 * SLOT, prefetch_timeout=600) as connector:
        connector.prefetch(chain(12))
        await_leases(9)
        assert engine.save(connector, chain(40, 1)).by_tier == {"dram": 23, "disk": 17}
        assert engine.load(connector, chain(9)).by_tier == {"dram": 9}


def test_blocks_are_spared_until_every_hint_is_withdrawn(engine, connector, await_leases):
    hints = [connector.prefetch(chain(8)), connector.prefetch(chain(8))]
    await_leases(16)
    for name, (hint, left) in enumerate(zip(hints, (8, 0), strict=True), 1):
        hint.withdraw()
        hint.withdraw()
        assert flood(engine, connector, name) == left


def test_blocks_are_spared_until_their_request_loads_them_elsewhere(engine, connector, await_leases):
    connector.prefetch(chain(12))
    await_leases(8)
    with engine.connect(**CAPS) as worker:
        engine.load(worker, chain(9))  # another request with the same beginning
        assert flood(engine, worker, 1) == 8
        engine.load(worker, chain(12).head(7))
        assert flood(engine, worker, 2) == 0


@pytest.mark.parametrize("seconds", [601, -3600])
def test_blocks_are_spared_until_the_time_is_up_or_the_clock_is_set_back(
    engine, connector, await_leases, monkeypatch, seconds
):
    connector.prefetch(chain(8))
    await_leases(8)
    assert flood(engine, connector, 1) == 8
    later = leases.now() + 1000 * seconds
    monkeypatch.setattr(leases, "now", lambda: later)
    assert flood(engine, connector, 2) == 0


def test_a_killed_process_spares_nothing(engine, connector, await_leases):
    with spawn(f"connector = Engine().connect(**{CAPS})\nconnector.prefetch(chain(8))\ninput()") as process:
        try:
            await_leases(8)
            assert flood(engine, connector, 1) == 8
        finally:
            process.kill()
    assert flood(engine, connector, 2) == 0


def test_leases_take_half_of_the_store_and_later_requests_wait_their_turn(engine, connector, await_leases, store):
    engine.save(connector, chain(20, 1))
    first = connector.prefetch(chain(8))
    connector.prefetch(chain(20, 1))
    connector.prefetch(chain(8))  # still waiting when the connector closes
    await_leases(8)
    first.withdraw()
    await_leases(16)
    assert flood(engine, connector, 2) == 0
    assert connector.lookup(chain(20, 1)) == 16
    assert metric(connector, "backend_faults_total", backend="local", kind="timeout") == 0


def test_a_prefetch_writes_the_blocks_in_its_way_to_the_disk(engine, await_leases):
    with engine.connect(dram_size=0) as connector:
        engine.save(connector, chain(8))
    with engine.connect(dram_size=32 * SLOT, prefetch_timeout=600) as connector:
        connector._session._tiers[0]._backend._writeback.stop()
        engine.save(connector, chain(32, 1))
        connector.prefetch(chain(8))
        await_leases(8)
        assert engine.load(connector, chain(32, 1)).by_tier == {"dram": 24, "disk": 8}


def test_shards_share_the_room_for_leases_and_a_window_takes_only_its_own(await_leases):
    engines = [Engine(shard="0"), Engine(shard="1"), Engine(window=32)]
    with kvc.connect(MODEL, [engine.cache for engine in engines], **CAPS | {"dram_size": 100 * SLOT}) as connector:
        connector.save(chain(30), [engine.compute(chain(30)) for engine in engines])
        connector.with_cache([engines[2].cache]).prefetch(chain(30))
        await_leases(2)
        connector.with_cache([engines[2].cache]).load(chain(30), engines[2].ids)
        await_leases(0)
        connector.with_cache([engine.cache for engine in engines[:2]]).prefetch(chain(30))
        await_leases(50)
        engines[0].save(connector.with_cache(engines[0].cache), chain(64, 1))
        assert connector.with_cache([engine.cache for engine in engines[:2]]).lookup(chain(30)) == 25


def test_a_load_that_overtakes_its_prefetch_leaves_no_lease(engine, connector, await_leases):
    engine.save(connector, chain(12, 1))
    engine.save(connector, chain(5, 2))
    for prefix in (chain(8), chain(12, 1), chain(5, 2)):
        connector.prefetch(prefix)
    await_leases(8)
    engine.load(connector, chain(12, 1))
    engine.load(connector, chain(8))
    await_leases(5)


def test_a_load_ends_no_lease_that_came_after_it(engine, connector, await_leases, monkeypatch):
    with engine.connect(**CAPS) as worker:
        worker._session._tiers[0]._backend._writeback.stop()
        engine.load(worker, chain(8))
        later = leases.now() + 1000
        monkeypatch.setattr(leases, "now", lambda: later)
        connector.prefetch(chain(8))
        await_leases(8)
        assert flood(engine, worker, 1) == 8


@pytest.mark.parametrize(
    ("step", "ending", "faults"),
    [
        ("add_lease", "withdrawn", 0),
        ("add_lease", "overtaken", 0),
        ("add_lease", "never", 1),
    ],
)
def test_a_locked_index_is_a_fault_only_while_the_prefetch_is_wanted(
    engine, connector, store, monkeypatch, step, ending, faults
):
    connector._session._tiers[0]._backend._writeback.stop()  # it would wait for the lock too
    locked, ended, returned = threading.Event(), threading.Event(), threading.Event()
    real_step, real_prefetch = getattr(Dram, step), Prefetcher.prefetch

    def behind_a_lock(dram, **arguments):
        with closing(sqlite3.connect(files(store["dram"], "index.db")[0], timeout=100)) as other:
            other.execute("BEGIN IMMEDIATE")
            locked.set()
            ended.wait(100)
            return real_step(dram, **arguments)

    def prefetch(*arguments):
        real_prefetch(*arguments)
        returned.set()

    monkeypatch.setattr(Dram, step, behind_a_lock)
    monkeypatch.setattr(Prefetcher, "prefetch", prefetch)
    hint = connector.prefetch(chain(8))
    assert locked.wait(100)
    if ending == "withdrawn":
        hint.withdraw()
    elif ending == "overtaken":
        assert engine.load(connector, chain(8)).blocks == 8
    ended.set()
    assert returned.wait(100)
    assert metric(connector, "backend_faults_total", backend="local", kind="timeout") == faults
