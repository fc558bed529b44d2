"""The node agent outside a pod. tests/pods/test_kubernetes.py runs it in the chart's."""

import signal
import sqlite3
from contextlib import closing

from kvconnector.diagnose.stores import open_backend
from kvconnector.settings import Settings
from tests.support import Engine, chain, eventually, spawn

SIZE = 40 << 20


def test_it_does_not_guess_how_much_memory_to_take(cli, store):
    assert cli("node-agent").fails_with("KVC_DRAM_SIZE is not set")
    assert not list(store["dram"].iterdir())


def test_it_restores_the_size_that_an_engine_lowered_and_keeps_the_blocks(store, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", str(SIZE))

    def is_allocated():
        return [path.stat().st_blocks * 512 for path in store["dram"].glob("dram/v*/arena")] == [SIZE]

    with spawn("from kvconnector.cli import main; main()", "node-agent") as agent:
        try:
            eventually(is_allocated)
            engine = Engine()
            with engine.connect(dram_size="4MB") as connector:
                assert engine.save(connector, chain(8)).by_tier == {"dram": 8}
                eventually(is_allocated)
                assert engine.load(connector, chain(8)).by_tier == {"dram": 8}
            agent.send_signal(signal.SIGINT)
            assert agent.wait(120) == 0
        finally:
            agent.kill()


def test_an_arena_that_is_allocated_is_watched_without_the_write_lock(store, caplog):
    with open_backend("local", Settings.load(dram_size=SIZE)) as backend:
        while backend.unguarded()._preallocate(SIZE):
            pass
        (index,) = store["dram"].glob("dram/v*/index.db")
        with closing(sqlite3.connect(index, timeout=120)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            assert backend.unguarded()._preallocate(SIZE) is False
            assert not caplog.records
