"""A fault in one tier or one process leaves the healthy ones alone."""

import itertools
import os
import shutil
import sqlite3
import threading
from contextlib import suppress

import pytest

from kvconnector.local import backend
from kvconnector.local.disk.store import Disk
from kvconnector.local.folder import Folder
from kvconnector.local.index import errors, upgrade
from tests.local import SLOT, files, flip, query
from tests.support import Engine, chain, eventually, run


@pytest.mark.parametrize(("owner", "stalled"), [(os, "preadv"), (Disk, "find")], ids=["data", "index"])
def test_hits_in_dram_are_served_while_every_call_to_the_disk_hangs(monkeypatch, fast_forward, owner, stalled):
    engine, others, released, hung = Engine(), Engine(), threading.Event(), []
    with engine.connect(dram_size=0) as connector:
        engine.save(connector, chain(4, 1))
    with engine.connect() as connector:
        connector._session._tiers[0]._backend._writeback.stop(60)
        engine.save(connector, chain(8))
        real, slow = getattr(owner, stalled), connector.with_cache(others.cache)
        monkeypatch.setattr(owner, stalled, lambda *given: (hung.append(1), released.wait(200), real(*given))[2])
        try:
            calls = [slow.load_async(chain(4, 1), others.ids, timeout=100) for _ in range(24)]
            calls += [slow.lookup_async(chain(4, 1), timeout=100) for _ in range(24)]
            eventually(lambda: len(hung) >= 4)
            assert (connector.lookup(chain(8)), engine.load(connector, chain(8)).by_tier) == (8, {"dram": 8})
            assert not any(call.done() for call in calls[:24])
            fast_forward(connector, 100)
            assert {call.result(60).blocks for call in calls[:24]} == {0}
            assert (connector.lookup(chain(9)), engine.load(connector, chain(8)).by_tier) == (8, {"dram": 8})
            assert engine.save(connector, chain(8, 2)).by_tier == {"dram": 8}
        finally:
            released.set()


@pytest.mark.parametrize(("tier", "off"), [("dram", "disk_size"), ("disk", "dram_size")])
def test_a_process_that_cannot_write_the_index_deletes_nothing(store, tier, off):
    code = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with (engine := Engine(pieces=1, piece_bytes=8)).connect(**{sys.argv[1]: 0}) as connector:
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, resource.RLIM_INFINITY))
            print(min(engine.save(connector, chain(1, name)).blocks for name in range(1, 4)))
            print(metric(connector, "backend_faults_total", backend="local", kind="damaged"))
    """
    with (engine := Engine()).connect(**{off: 0}) as connector:
        engine.save(connector, chain(1))
        assert run(code, off).split() == ["0", "0"]
        assert engine.load(connector, chain(1)).by_tier == {tier: 1}


def test_without_sqlites_name_for_an_io_error_only_a_cut_log_is_damage(store):
    with (engine := Engine()).connect(disk_size=0) as connector:
        engine.save(connector, chain(8))
        (index,), nameless = files(store["dram"], "index.db"), sqlite3.OperationalError("disk I/O error")
        assert not isinstance(errors.translated(nameless, index), errors.Damaged)
        os.truncate(f"{index}-wal", 0)
        assert isinstance(errors.translated(nameless, index), errors.Damaged)


@pytest.mark.parametrize(("tier", "off"), [("dram", "disk_size"), ("disk", "dram_size")])
@pytest.mark.parametrize("wiped", [False, True], ids=["between runs", "wiped under an engine"])
def test_the_store_that_replaces_a_damaged_one_has_the_operators_capacity(store, tier, off, wiped):
    (engine := Engine()).connect(**{off: 0, f"{tier}_size": 300 * SLOT}).close()
    if not wiped:
        files(store[tier], "index.db")[0].unlink()
    with engine.connect(**{off: 0}) as connector:
        with suppress(OSError):  # the background thread may be making the next store
            shutil.rmtree(store[tier]) if wiped else None
        eventually(lambda: engine.save(connector, chain(8)).blocks == 8)
    assert query(store[tier], "SELECT value FROM counters WHERE name = 'capacity'") == [(300 * SLOT,)]


def test_saves_with_a_short_timeout_go_on_to_dram_while_the_disk_hangs(monkeypatch):
    engine, released, hung, append = Engine(), threading.Event(), threading.Event(), Disk.append
    with engine.connect(dram_size=8 * SLOT) as connector:
        monkeypatch.setattr(
            Disk, "append", lambda *given, **named: (hung.set(), released.wait(200), append(*given, **named))[2]
        )
        try:
            engine.save(connector, chain(8))
            assert hung.wait(100)
            names = itertools.count(1)
            eventually(
                lambda: connector.save(chain(8, next(names)), engine.ids, timeout=0.5).by_tier == {"dram": 8}, 60
            )
        finally:
            released.set()


@pytest.mark.parametrize(("owner", "stalled"), [(Folder, "resolved"), (Disk, "__init__")], ids=["path", "index"])
@pytest.mark.parametrize("dram_size", ["8m", 8 * SLOT], ids=["room for warm-up", "none"])
def test_an_engine_starts_while_the_disk_hangs_and_uses_it_afterwards(monkeypatch, dram_size, owner, stalled):
    engine, released, real = Engine(), threading.Event(), getattr(owner, stalled)
    monkeypatch.setattr(backend, "_HUNG_SECONDS", 0.1)
    monkeypatch.setattr(upgrade, "is_advancing", lambda: False)
    monkeypatch.setattr(owner, stalled, lambda *given, **named: (released.wait(200), real(*given, **named))[1])
    try:
        with engine.connect(dram_size=dram_size) as connector:
            assert engine.save(connector, chain(8)).by_tier == engine.load(connector, chain(8)).by_tier == {"dram": 8}
            released.set()
    finally:
        released.set()
    with engine.connect(dram_size=0) as connector:
        assert engine.load(connector, chain(8)).by_tier == {"disk": 8}


def test_a_block_that_the_disk_holds_twice_does_not_cost_the_tier(store):
    with (engine := Engine()).connect(dram_size=0) as connector:
        engine.save(connector, chain(8))
        engine.save(connector, chain(8, 1))
        query(
            store["disk"],
            "INSERT INTO runs SELECT serial + 100, 1, slot, scope, step, 4, 0, 0, 0, 0, 0, tenant, born, 0, "
            "low, high, seal, "
            "substr(keys, 129, 32), scope, NULL, positions, crcs, keys FROM runs ORDER BY serial LIMIT 1",
        )
        ((position,),) = query(store["disk"], "SELECT min(position) FROM blocks WHERE depth = 3")
        flip(files(store["disk"], "segment-*")[0], position % (1 << 36))
        assert engine.load(connector, chain(4)).blocks == 3
        assert engine.save(connector, chain(8)).blocks == 8
        assert [engine.load(connector, chain(8, name)).blocks for name in range(2)] == [8, 8]


def test_an_error_in_a_backends_time_limit_does_not_reach_the_engine(monkeypatch):
    with (engine := Engine()).connect() as connector:
        monkeypatch.setattr(backend.LocalBackend, "time_limit", lambda *_: 1 / 0)
        assert (engine.save(connector, chain(8)).blocks, connector.lookup(chain(8))) == (8, 8)
