import os
import shutil
import stat
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvconnector as kvc
from tests.local import SLOT, check_arena, files, query
from tests.support import Engine, chain, run


def hits(connector, *names):
    return [connector.lookup(chain(64, name)) for name in names]


def test_the_least_recently_used_chain_loses_its_tail_first():
    engine = Engine()
    with engine.connect(dram_size=80 * SLOT, disk_size=0) as connector:
        for name in range(4):
            engine.save(connector, chain(20, name))
        engine.load(connector, chain(20, 0))
        engine.save(connector, chain(25, 4))
        assert hits(connector, *range(5)) == [20, 0, 15, 20, 25]


def test_a_window_group_loses_its_head_first():
    engine = Engine(window=16)
    with engine.connect(dram_size=6 * SLOT, disk_size=0) as connector:
        engine.save(connector, chain(4))
        engine.save(connector, chain(4, 1))
        assert connector.stored(chain(4)) == [False, False, True, True]


def test_a_chain_longer_than_the_store_keeps_its_head():
    engine = Engine()
    with engine.connect(dram_size=10 * SLOT, disk_size=0) as connector:
        engine.save(connector, chain(8))
        assert engine.save(connector, chain(30), start=8) == kvc.Transfer(2, 32, {"dram": 2}, "full")
        assert engine.load(connector, chain(30)).blocks == 10


def test_connecting_evicts_nothing_and_leaves_nothing(store):
    engine = Engine()
    for _ in range(2):
        with engine.connect(dram_size=64 * SLOT, disk_size=0) as connector:
            assert connector.lookup(chain(64)) == query(store["dram"], "SELECT count(*) FROM blocks")[0][0]
            engine.save(connector, chain(64))
    assert query(store["dram"], "SELECT count(*) FROM blocks") == [(64,)]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.integers(1, 12)), min_size=10, max_size=40))
def test_block_sizes_share_one_capacity(store, saves):
    shutil.rmtree(store["dram"])
    engines = [Engine(blocks=12, pieces=pieces, piece_bytes=4000) for pieces in (1, 3, 7)]
    with engines[0].connect(dram_size=60 * 4096, disk_size=0) as first:
        for which, name, blocks in saves:
            name += 6 * which  # with equal tokens, the engines would count as shards of one request
            engine, connector = engines[which], first.with_cache(engines[which].cache)
            saved = engine.save(connector, chain(blocks, name))
            assert engine.load(connector, chain(blocks, name)).blocks >= saved.blocks >= min(blocks, 2)
    assert check_arena(store["dram"]) <= 60 * 4096


def test_what_leaves_dram_is_on_disk_and_comes_back_up():
    engine = Engine()
    with engine.connect(dram_size=16 * SLOT) as connector:
        for name in range(12):
            assert engine.save(connector, chain(16, name)).by_tier == {"dram": 16}
        assert hits(connector, *range(12)) == [16] * 12
    with engine.connect() as connector:
        assert engine.load(connector, chain(16, 3)).by_tier == {"disk": 16}
        assert engine.load(connector, chain(16, 3)).by_tier == {"dram": 16}


def test_the_disk_stays_within_its_cap_and_keeps_what_is_in_use(store):
    engine, cap = Engine(), 8 << 20
    for name in range(1, 40):
        with engine.connect(dram_size=32 * SLOT, disk_size=cap) as connector:
            engine.save(connector, chain(24, name))
            assert name == 1 or engine.load(connector, chain(8)).blocks == 8
            engine.save(connector, chain(8))
        assert sum(path.stat().st_size for path in files(store["disk"])) <= cap
    shutil.rmtree(store["dram"])
    with engine.connect() as connector:
        assert hits(connector, 0, 1, 39) == [8, 0, 24]
    assert len(files(store["disk"], "segment-*")) <= 20


def test_a_lowered_capacity_takes_effect_and_an_unset_one_changes_nothing(store):
    engine = Engine()
    with engine.connect(dram_size="8m", disk_size="64m") as running:
        for name in range(8):
            engine.save(running, chain(64, name))
        with engine.connect(dram_size=100 * SLOT, disk_size="4m"), engine.connect():
            engine.save(running, chain(64, 9))
            assert engine.load(running, chain(64, 9)).blocks == 64
    assert check_arena(store["dram"]) == 100 * SLOT
    assert sum(path.stat().st_size for path in files(store["disk"])) <= 4 << 20


def test_old_versions_of_the_weights_leave_nothing_in_the_index(store):
    engine = Engine()
    with engine.connect(dram_size=4 * SLOT, disk_size=0) as connector:
        for version in range(20):
            connector.switch_model(kvc.ModelIdentity(str(version)))
            engine.save(connector, chain(4))
        assert query(store["dram"], "SELECT count(*) FROM scopes") == [(1,)]
        connector.clear()
        assert query(store["dram"], "SELECT count(*) FROM scopes") == [(0,)]


def test_blocks_go_only_to_their_own_connectors_disk(store, tmp_path):
    engine = Engine()
    with engine.connect() as connector:
        connector._session._tiers[0]._backend._writeback.stop()
        engine.save(connector, chain(8))
        engine.connect(disk_dir=tmp_path / "other").close()
    assert (len(files(tmp_path / "other", "segment-*")), len(files(store["disk"], "segment-*"))) == (0, 1)


def test_a_lookup_lists_no_directory(monkeypatch):
    engine = Engine()
    with engine.connect(dram_size=0) as connector:
        engine.save(connector, chain(8))
        for name in ("listdir", "scandir"):
            monkeypatch.setattr(os, name, None)
        found = connector.lookup(chain(9))
        monkeypatch.undo()
    assert found == 8


@pytest.mark.parametrize(
    ("off", "blocks", "pieces", "piece_bytes"),
    [("disk_size", 128, 64, 32768), ("dram_size", 128, 64, 32768), ("disk_size", 200_000, 1, 8)],
)
def test_a_transfer_allocates_little_however_much_it_moves(off, blocks, pieces, piece_bytes):
    code = """
        import threading
        def anonymous():
            return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10
        blocks, pieces, piece_bytes = map(int, sys.argv[2:])
        engine, prefix = Engine(blocks, pieces, piece_bytes), chain(blocks)
        engine.memory[:] = 1
        with engine.connect(timeout=200, **{"dram_size": "2g", "disk_size": "2g", sys.argv[1]: 0}) as connector:
            peak = before = anonymous()
            for call in (connector.save_async, connector.load_async):
                future = call(prefix, engine.ids)
                while not future.done():
                    peak = max(peak, anonymous())
                    time.sleep(0.002)
                assert future.result().blocks == blocks
        print(peak - before)
    """
    assert int(run(code, off, blocks, pieces, piece_bytes)) < 64 << 20


class TestFolders:
    def test_everything_is_private_whatever_the_umask(self, tmp_path):
        root, engine, umask = tmp_path / "a b?#%41'", Engine(), os.umask(0)
        try:
            with engine.connect(dram_dir=root, disk_dir=root, dram_size=4 * SLOT) as connector:
                assert engine.save(connector, chain(8)).blocks == 8
                modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (root, *root.rglob("*"))}
        finally:
            os.umask(umask)
        assert modes == {(True, 0o700), (False, 0o600)}

    def test_a_file_in_the_way_is_named(self, tmp_path):
        (tmp_path / "file").touch()
        with pytest.raises(kvc.ConfigError, match="KVC_DISK_DIR"):
            Engine().connect(disk_dir=tmp_path / "file")

    def test_a_newer_store_is_refused_and_left_untouched(self, store):
        newer = store["disk"] / "disk" / "v3-abc"
        newer.mkdir(parents=True)
        (newer / "index.db").write_text("from the future")
        with pytest.raises(kvc.ConfigError, match=r"v3-abc.*format 3"):
            Engine().connect()
        assert [(path, path.read_text()) for path in files(store["disk"])] == [(newer / "index.db", "from the future")]

    def test_the_disk_defaults_to_the_users_cache_folder(self, monkeypatch, tmp_path):
        monkeypatch.delenv("KVC_DISK_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        Engine().connect().close()
        assert Path(tmp_path / "cache/kvconnector/disk").is_dir()

    def test_no_tier_at_all_is_refused(self):
        with pytest.raises(kvc.ConfigError, match="both 0"):
            Engine().connect(dram_size=0, disk_size=0)


def test_a_save_that_runs_out_of_time_costs_no_other_its_place_on_the_disk():
    engine = Engine()
    with engine.connect(dram_size=16 * SLOT) as connector:
        writeback = connector._session._tiers[0]._backend._writeback
        writeback.stop()
        engine.save(connector, chain(16))
        with writeback._flushing:
            writeback.flush_next_victims(lambda: 0.002)
        engine.save(connector, chain(16, 1))
        assert engine.load(connector, chain(16)).by_tier == {"disk": 16}
