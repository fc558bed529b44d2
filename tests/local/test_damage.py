"""Whatever happens to the store's files, a call gives the right bytes or a miss."""

import errno
import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

import kvconnector as kvc
from kvconnector.local.dram.arena import Arena
from tests.local import SLOT, files, flip, query
from tests.support import Engine, chain, metric, run

ONLY = {"dram": {"disk_size": 0}, "disk": {"dram_size": 0}}
each_tier = pytest.mark.parametrize("tier", ONLY)


def locate(store, tier, depth):
    ((position,),) = query(store[tier], f"SELECT position FROM blocks WHERE depth = {depth}")
    segment, offset = divmod(position, 1 << 36)
    return files(store[tier], "arena" if tier == "dram" else f"segment-*{segment}")[0], offset


@each_tier
@pytest.mark.parametrize("offset", [0, 5000, SLOT - 1])
def test_a_flipped_byte_ends_the_run_and_the_next_save_repairs_it(store, tier, offset):
    engine = Engine()
    with engine.connect(**ONLY[tier]) as connector, engine.connect(**ONLY[tier]) as other:
        engine.save(connector, chain(8))
        for depth in (3, 6):
            path, start = locate(store, tier, depth)
            flip(path, start + offset)
        assert engine.load(connector, chain(8)) == kvc.Transfer(3, 48, {tier: 3}, "corrupt")
        assert not engine.memory[:, engine.ids[3]].any()
        assert metric(connector, "backend_faults_total", backend="local", kind="corrupt") == 1
        assert other.lookup(chain(8)) == 3
        engine.save(other, chain(8))
        assert engine.load(connector, chain(8)).blocks == 8


def test_a_block_damaged_in_dram_is_read_from_the_disk(store):
    engine = Engine()
    with engine.connect() as connector:
        engine.save(connector, chain(8))
    flip(*locate(store, "dram", 2))
    with engine.connect() as connector:
        assert engine.load(connector, chain(8)).by_tier == {"dram": 7, "disk": 1}
        assert engine.load(connector, chain(8)).by_tier == {"dram": 8}


@each_tier
def test_intact_bytes_under_the_wrong_key_fail(store, tier):
    engine = Engine()
    with engine.connect(**ONLY[tier]) as connector:
        engine.save(connector, chain(1))
        engine.save(connector, chain(1, 1))
        with closing(sqlite3.connect(files(store[tier], "index.db")[0], isolation_level=None)) as index:
            first, second = (key for (key,) in index.execute("SELECT key FROM runs").fetchall())
            for old, new in ((first, b"spare"), (second, first), (b"spare", second)):
                index.execute("UPDATE runs SET key = ? WHERE key = ?", (new, old))
        assert engine.load(connector, chain(1)) == kvc.Transfer(0, 0, {}, "corrupt")


def test_a_block_evicted_in_the_middle_of_its_load_is_a_miss(monkeypatch):
    engine, rival, read = Engine(), Engine(), Arena.read
    with engine.connect(dram_size=8 * SLOT, disk_size=0) as connector, rival.connect(disk_size=0) as other:
        engine.save(connector, chain(8))
        monkeypatch.setattr(Arena, "read", lambda *given: (rival.save(other, chain(3, 1)), read(*given))[1])
        assert engine.load(connector, chain(8)) == kvc.Transfer(5, 80, {"dram": 5}, "miss")


def test_an_arena_cut_in_the_middle_of_a_load_is_survived(monkeypatch, store):
    engine, read = Engine(), Arena.read
    with engine.connect(disk_size=0) as connector:
        engine.save(connector, chain(8))
        path, start = locate(store, "dram", 5)
        with monkeypatch.context() as patch:
            patch.setattr(Arena, "read", lambda *given: (os.truncate(path, start), read(*given))[1])
            assert engine.load(connector, chain(8)).blocks == 5
        assert engine.save(connector, chain(8)).blocks == engine.load(connector, chain(8)).blocks == 8


def test_a_reboot_loses_nothing_that_was_closed(store):
    engine = Engine()
    with engine.connect() as connector:
        engine.save(connector, chain(40))
    shutil.rmtree(store["dram"])
    with engine.connect() as connector:
        assert engine.load(connector, chain(40)).by_tier == {"disk": 40}


def test_a_python_that_cannot_probe_the_page_cache_reads_the_disk(monkeypatch):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    with (engine := Engine()).connect(dram_size=0) as connector:
        engine.save(connector, chain(8))
        assert engine.load(connector, chain(8)).by_tier == {"disk": 8}


def test_a_process_that_forgets_to_close_still_drains(store):
    run("engine = Engine()\nengine.connect().save_async(chain(40), engine.compute(chain(40)))")
    shutil.rmtree(store["dram"])
    with (engine := Engine()).connect() as connector:
        assert engine.load(connector, chain(40)).blocks == 40


def scribble(path):
    with path.open("r+b") as file:
        file.write(random.Random(0).randbytes(path.stat().st_size))


HARMS = {
    "delete": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "halve": lambda path: os.truncate(path, path.stat().st_size // 2),
    "scribble": scribble,
    "wipe the folder": lambda path: shutil.rmtree(path.parent.parent.parent),
}


def harm_from_outside(folder, pattern, harm):
    """Closing a file drops this process's SQLite locks on it, so another process does the harm."""
    code = "from tests.local.test_damage import *\nHARMS[sys.argv[3]](files(Path(sys.argv[1]), sys.argv[2])[0])"
    run(code, folder, pattern, harm) if harm == "scribble" else HARMS[harm](files(folder, pattern)[0])


def recovers(engine, connector, blocks=8, name=0):
    """Damage may come to light only after the first save, and then takes that along as the tier starts again."""
    engine.load(connector, chain(blocks, name))
    return any(
        engine.save(connector, chain(blocks, name)).blocks
        == engine.load(connector, chain(blocks, name)).blocks
        == blocks
        for _ in range(2)
    )


@each_tier
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["data", "index.db", "index.db-wal", "index.db-shm"])
def test_a_file_harmed_under_a_running_engine_costs_at_most_a_recompute(store, tier, pattern, harm):
    pattern = pattern.replace("data", "arena" if tier == "dram" else "segment-*")
    engine = Engine()
    with engine.connect(**ONLY[tier]) as connector:
        engine.save(connector, chain(8))
        harm_from_outside(store[tier], pattern, harm)
        assert recovers(engine, connector)
    with engine.connect(**ONLY[tier]) as connector:
        assert recovers(engine, connector)


@each_tier
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["data", "index.db"])
def test_a_file_harmed_between_runs_costs_at_most_a_recompute(store, tier, pattern, harm):
    engine = Engine()
    with engine.connect(**ONLY[tier]) as connector:
        engine.save(connector, chain(8))
    HARMS[harm](files(store[tier], pattern.replace("data", "arena" if tier == "dram" else "segment-*"))[0])
    with engine.connect(**ONLY[tier]) as connector:
        assert recovers(engine, connector)


@each_tier
def test_flipped_bytes_in_the_index_cost_at_most_a_recompute(store, tier, tmp_path, monkeypatch):
    engine, chooser = Engine(), random.Random(1)
    # The index keeps traces of random names, which would make each run flip other bytes.
    monkeypatch.setattr("secrets.randbits", chooser.getrandbits)
    monkeypatch.setattr("secrets.token_hex", lambda size: chooser.randbytes(size).hex())
    settings = {"dram_size": 80 * SLOT, "disk_size": "64m"} | ONLY[tier]
    with engine.connect(**settings) as connector:
        for name in range(3):
            engine.save(connector, chain(8, name))
    pristine = shutil.copytree(store[tier], tmp_path / "pristine")
    in_use = [at for at, byte in enumerate(files(pristine, "index.db")[0].read_bytes()) if byte]
    for offset in [*range(16, 24), *chooser.sample(in_use, 60)]:
        shutil.rmtree(store[tier])
        flip(files(shutil.copytree(pristine, store[tier]), "index.db")[0], offset)
        with engine.connect(**settings) as connector:
            assert recovers(engine, connector), offset
            assert recovers(engine, connector, 40, 9), offset


def test_blocks_come_back_from_the_disk_itself_in_many_batches(store):
    engine = Engine(blocks=40, piece_bytes=300_001)
    with engine.connect() as connector:
        engine.save(connector, chain(40))
    shutil.rmtree(store["dram"])
    flip(*locate(store, "disk", 33))
    for path in files(store["disk"], "segment-*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with engine.connect() as connector:
        assert engine.load(connector, chain(40)) == kvc.Transfer(33, 528, {"disk": 33}, "corrupt")
        assert engine.load(connector, chain(33)).by_tier == {"dram": 33}


def test_blocks_on_an_unreadable_sector_are_stored_afresh(monkeypatch):
    engine, preadv = Engine(), os.preadv

    def failing(descriptor, buffers, offset, *flags):
        if offset == bad and not flags:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, buffers, offset, *flags)

    with engine.connect(dram_size=0) as connector:
        engine.save(connector, chain(8))
        bad = connector._session._tiers[0]._backend._disk.opened.files.size(1) - 8 * SLOT
        monkeypatch.setattr(os, "preadv", failing)
        assert engine.load(connector, chain(8)).blocks == 0
        engine.save(connector, chain(8))
        assert engine.load(connector, chain(8)).blocks == 8
