"""Tests the index against a file that is truncated during a query, a reader that never ends, and lost rows."""

import gc
import os
import sqlite3
import time
import weakref
from contextlib import closing, suppress

import pytest

from kvconnector.local import writeback
from kvconnector.local.blocks import within
from kvconnector.local.dram.arena import Arena
from kvconnector.local.entries import NO_ENTRIES
from kvconnector.local.index.database import Damaged, Database, Transaction
from kvconnector.memory.gate import DeadlineExceeded
from tests.local import SLOT, files
from tests.support import Engine, chain, eventually, metric, run


def test_shared_memory_cut_in_the_middle_of_a_query_is_damage(tmp_path):
    Database.create(tmp_path / "index.db", "CREATE TABLE numbers (number);")
    database = Database(tmp_path / "index.db", within(60))
    with pytest.raises(Damaged, match="middle of a query"), database.reading(within(60)) as txn:
        os.truncate(tmp_path / "index.db-shm", 0)
        txn.run("SELECT count(*) FROM numbers")
    assert not database.intact()


@pytest.mark.parametrize("off", ["disk_size", "dram_size"])
def test_an_engine_outlives_a_cut_before_any_statement_of_a_save(store, monkeypatch, off):
    engine, real, countdown = Engine(), Transaction.run, [0]

    def cutting(*arguments, **parameters):
        countdown[0] -= 1
        if countdown[0] == 0:
            with suppress(FileNotFoundError):  # another thread is replacing the store
                for path in files(store["dram" if off == "disk_size" else "disk"], "index.db-shm"):
                    os.truncate(path, 0)
        return real(*arguments, **parameters)

    monkeypatch.setattr(Transaction, "run", cutting)
    with engine.connect(timeout=200, **{off: 0}) as connector:
        for statement in range(1, 16):
            countdown[0] = statement
            engine.save(connector, chain(4, statement))
            engine.load(connector, chain(4, statement))
        countdown[0] = 0
        assert metric(connector, "backend_faults_total", backend="local", kind="damaged") > 0


def test_a_bus_error_outside_a_query_still_ends_the_process(tmp_path):
    code = """
        import mmap, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        from kvconnector.local.index.sigbus import lower_shield, raise_shield
        with open(sys.argv[1], "w+b") as file:
            file.truncate(4096)
            mapped = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
        raise_shield()
        lower_shield()
        if not os.fork():
            os._exit(mapped[0])
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(code, tmp_path / "file").strip() == "-7"


def taken(folder):
    return sum(path.stat().st_size for path in files(folder))


def test_a_reader_that_never_ends_takes_the_disk_over_no_cap(store):
    engine, cap = Engine(), 16 << 20
    with engine.connect(dram_size=0, disk_size=cap, timeout=200) as connector:
        for name in range(16):
            engine.save(connector, chain(64, name))
        with closing(sqlite3.connect(files(store["disk"], "index.db")[0], isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM counters").fetchall()
            for name in range(16, 200):
                saved = engine.save(connector, chain(16, name))
                assert taken(store["disk"]) <= cap
                if saved.reason:
                    break
            assert saved.reason
        assert engine.save(connector, chain(16, 200)).blocks == 16


@pytest.mark.parametrize(
    "damage", ["UPDATE segments SET size = 0 WHERE id < {newest}", "DELETE FROM segments WHERE id < {newest}"]
)
def test_segments_that_the_index_has_forgotten_count_or_go(store, damage):
    engine, cap = Engine(), 512 * SLOT
    with engine.connect(dram_size=0, disk_size=cap, timeout=200) as connector:
        for name in range(8):
            engine.save(connector, chain(64, name))
        with closing(sqlite3.connect(files(store["disk"], "index.db")[0], isolation_level=None)) as index:
            index.execute(damage.format(newest="(SELECT max(id) FROM segments)"))
        for name in range(8, 16):
            engine.save(connector, chain(64, name))
            assert taken(store["disk"]) <= cap


def test_a_clear_in_the_middle_of_a_flush_is_not_damage(store, monkeypatch):
    engine, real = Engine(), Transaction.rows
    monkeypatch.setattr(writeback, "start_thread", lambda *_: True)  # so that the blocks wait for `close`

    def clearing(txn, columns, source, **parameters):
        if "FROM scopes WHERE id" in source:
            monkeypatch.setattr(Transaction, "rows", real)
            cleared.extend([other.clear(), other.clear()])
        return real(txn, columns, source, **parameters)

    with engine.connect(disk_size=0) as other:
        with engine.connect() as connector:
            engine.save(connector, chain(4))
            cleared = []
            monkeypatch.setattr(Transaction, "rows", clearing)
        assert cleared == [True, True]
        assert metric(connector, "backend_faults_total", backend="local", kind="damaged") == 0


@pytest.mark.parametrize("tier", ["dram", "disk"])
def test_a_flipped_bit_does_not_raise_the_capacity(store, tier):
    engine, cap = Engine(), 4 << 20
    with engine.connect(**{"dram_size": 0, "disk_size": 0, f"{tier}_size": cap}) as connector:
        with closing(sqlite3.connect(files(store[tier], "index.db")[0], timeout=100, isolation_level=None)) as index:
            index.execute("UPDATE counters SET value = value | 1 << 30 WHERE name = 'capacity'")
        for name in range(6):
            engine.save(connector, chain(64, name))
    assert sum(path.stat().st_size for path in files(store[tier], "[as]*")) <= cap


def test_a_replaced_store_is_let_go_without_waiting_for_the_garbage_collector(store, monkeypatch):
    engine, arenas = Engine(), []

    def expiring(arena, *_):
        arenas.append(weakref.ref(arena))
        raise DeadlineExceeded("the deadline has passed")

    gc.disable()
    try:
        with engine.connect(disk_size=0) as connector:
            engine.save(connector, chain(4))
            monkeypatch.setattr(Arena, "read", expiring)
            assert engine.load(connector, chain(4)).reason == "timeout"
            files(store["dram"], "arena")[0].unlink()
            engine.save(connector, chain(4))
            eventually(lambda: arenas[0]() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize(("seconds", "faults"), [(0, 0), (0.05, 1)])
def test_a_locked_index_is_a_fault_only_if_the_call_had_time_to_wait(store, seconds, faults):
    looks = []

    def remaining():  # it starts when it is first read, so a slow machine cannot use the time up before the call
        looks.append(time.monotonic())
        return max(0, seconds - (looks[-1] - looks[0]))

    with Engine().connect(disk_size=0) as connector:
        backend = connector._session._tiers[0]._backend
        backend._writeback.stop()  # it would wait for the lock too
        with closing(sqlite3.connect(files(store["dram"], "index.db")[0], timeout=100)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert (
                backend._dram.attempt(
                    lambda dram: dram.lease_budget(NO_ENTRIES, SLOT, remaining, exact=True), remaining
                )
                is None
            )
        assert metric(connector, "backend_faults_total", backend="local", kind="timeout") == faults
