"""A fault in one tier or one process leaves the healthy ones alone."""

import os
import shutil
import sqlite3
import threading
from contextlib import suppress

import pytest

from kvconnector.local.disk.store import Disk
from kvconnector.local.index import errors
from tests.local import SLOT, files, query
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
