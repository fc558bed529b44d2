"""Real processes that share one store, and die or stop at the worst moments."""

import json
import os
import random
import shutil
import signal
import time
from contextlib import contextmanager

import pytest

from tests.local import SLOT, check_arena, files, query
from tests.support import Engine, chain, run, spawn

CAPS = {"dram_size": 96 * SLOT, "disk_size": 6 << 20}
CHURN = f"""
    import collections, json, random
    engine, chooser, outcomes = Engine(), random.Random(sys.argv[1]), collections.Counter()
    with engine.connect(timeout=60, **{CAPS}) as connector:
        print("ready")
        sys.stdin.readline()
        for _ in range(int(sys.argv[2])):
            prefix = chain(chooser.randint(1, 24), chooser.randrange(40))
            loaded = engine.load(connector, prefix)
            saved = engine.save(connector, prefix, loaded.blocks)
            outcomes.update({{"blocks": loaded.blocks, str(loaded.reason): 1, str(saved.reason): 1}})
    print(json.dumps(outcomes))
"""


def start(code, *arguments):
    process = spawn(code, *arguments)
    assert process.stdout.readline() == "ready\n"
    return process


def check_store(store):
    engine = Engine()
    with engine.connect(eviction="lru", **CAPS) as connector:
        assert {engine.load(connector, chain(24, name)).reason for name in range(40)} <= {None, "miss"}
        assert engine.save(connector, chain(64, 99)).by_tier == {"dram": 64}
    assert check_arena(store["dram"]) <= CAPS["dram_size"]
    assert query(store["dram"], "SELECT count(*) FROM reservations") == [(0,)]
    assert sum(path.stat().st_size for path in files(store["disk"])) <= CAPS["disk_size"]
    assert [query(folder, "PRAGMA integrity_check") for folder in store.values()] == [[("ok",)]] * 2
    assert not files(store["dram"], "owner-*")


def test_eight_processes_write_and_evict_at_once(store):
    processes = [spawn(CHURN, seed, 120) for seed in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        outcomes = json.loads(process.communicate(timeout=250)[0])
        assert outcomes.pop("blocks") > 0
        assert set(outcomes) <= {"None", "miss", "full"}
    check_store(store)


def test_kill_9_at_random_moments_leaves_the_store_intact(store):
    chooser, stores = random.Random(0), set()
    for turn in range(5):
        processes = [spawn(CHURN, 3 * turn + seed, 10**6) for seed in range(3)]
        for process in processes:
            assert process.stdout.readline() == "ready\n"
            print(file=process.stdin, flush=True)
        for process in processes:
            time.sleep(chooser.uniform(0, 0.15))
            process.kill()
            process.communicate()
            assert process.returncode == -signal.SIGKILL
        stores |= {path.parent for folder in store.values() for path in files(folder, "index.db")}
    check_store(store)
    assert len(stores) == 2


HALT = """
    import pkgutil, signal
    path, method = sys.argv[1].rsplit(".", 1)
    owner = pkgutil.resolve_name(f"kvconnector.local.{path}")
    engine, real = Engine(), getattr(owner, method)
    def halting(*arguments, **options):
        result = real(*arguments, **options)
        setattr(owner, method, real)
        # Sent to the process, a stop would go to the main thread, and this one would run on until that woke up.
        signal.raise_signal(getattr(signal, sys.argv[2]))
        return result
    with engine.connect(timeout=200, dram_size=96 * 4 * 4096, disk_size=6 << 20) as connector:
        setattr(owner, method, halting)
        print("ready")
        engine.save(connector, chain(64, 7))
"""


@pytest.mark.parametrize(
    "after",
    [
        "dram.space.reserve",
        "dram.arena.Arena.write",
        "index.runs.add",
        "dram.store.Dram.write",
        "staging.Staged.write",
        "disk.store.Disk.append",
    ],
)
def test_kill_9_after_each_step_of_a_write_leaves_the_store_intact(store, after):
    with start(HALT, after, "SIGKILL") as process:
        assert process.wait(120) == -signal.SIGKILL
    with (engine := Engine()).connect() as connector:
        published = after.startswith(("dram.store", "staging", "disk"))
        assert engine.load(connector, chain(64, 7)).blocks == 64 * published
    check_store(store)


def test_another_process_writes_to_disk_what_a_killed_one_left_in_dram(store):
    with start(HALT, "dram.store.Dram.write", "SIGKILL") as process:
        process.wait(120)
    run("Engine().connect().close()")
    shutil.rmtree(store["dram"])
    with (engine := Engine()).connect() as connector:
        assert engine.load(connector, chain(64, 7)).by_tier == {"disk": 64}


@contextmanager
def writer_paused(after):
    """Give a writer once every thread of it has stopped."""
    with start(HALT, after, "SIGSTOP") as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


def test_a_paused_writer_keeps_its_space_and_finishes_later():
    engine = Engine()
    with writer_paused("dram.arena.Arena.write") as process, engine.connect(disk_size=0) as connector:
        assert engine.save(connector, chain(64, 1)).blocks == 32
        process.send_signal(signal.SIGCONT)
        assert process.wait(120) == 0
        assert engine.load(connector, chain(64, 7)).blocks == 64


def test_a_writer_paused_with_the_index_locked_stops_no_load_and_no_connect(monkeypatch):
    engine = Engine()
    with engine.connect(**CAPS) as earlier:  # closed, or the writer might stop while it takes these to the disk
        engine.save(earlier, chain(8))
    with engine.connect(**CAPS) as connector:
        with writer_paused("dram.space.reserve"):
            assert engine.save(connector, chain(8, 1)).by_tier == {"disk": 8}
            assert engine.load(connector, chain(8)).by_tier == {"dram": 8}
            with engine.connect(**CAPS) as newcomer:
                assert engine.load(newcomer, chain(8, 1)).blocks == 8
        # The save may meet the connector's own thread at the lock, catching up.
        monkeypatch.setattr("kvconnector.local.index.database._LEAST_LOCK_WAIT_SECONDS", 60)
        assert engine.save(connector, chain(8, 2)).by_tier == {"dram": 8}
