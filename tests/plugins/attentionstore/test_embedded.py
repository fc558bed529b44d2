"""The embedded driver keeps what the embedded store promises."""

import shutil

import pytest

from kvconnector.memory import engine_lock
from tests.support import Engine, chain, run
from tests.testing.damage import flip_every_page
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


@pytest.fixture(autouse=True)
def embedded(store, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "attentionstore")
    monkeypatch.setenv("AS_DRIVER", "embedded")
    monkeypatch.setenv("KVC_TIMEOUT", "60")


def test_save_in_flight_at_exit_reaches_the_disk_and_survives_a_reboot(store):
    run("""
        engine = Engine()
        engine.connect().save_async(chain(40), engine.compute(chain(40)))
    """)
    shutil.rmtree(store["dram"])
    engine = Engine()
    with engine.connect() as connector:
        assert engine.load(connector, chain(40)).blocks == 40


def test_folders_and_sizes_given_to_connect_are_the_ones_used(store, tmp_path):
    engine = Engine()
    with engine.connect(dram_size=0, disk_dir=tmp_path / "other") as connector:
        assert engine.save(connector, chain(4)).blocks == 4
    assert list((tmp_path / "other").glob("disk/v*/segment-*"))
    assert not store["disk"].exists() and not list(store["dram"].glob("dram/v*/arena"))


def test_engines_lock_is_taken_only_for_the_engines_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("KVC_LOCK_FILE", str(tmp_path / "lock"))
    engine, held, taken = Engine(), engine_lock.held, []
    with engine.connect() as connector:
        monkeypatch.setattr(engine_lock, "held", lambda path, gate: taken.append(path) or held(path, gate))
        assert engine.save(connector, chain(4)).blocks == 4
    assert taken == [tmp_path / "lock"]


def test_chain_written_in_slices_loses_its_tail_before_its_head(monkeypatch):
    monkeypatch.setenv("AS_WRITE_SLICE_BLOCK_NUM", "4")
    engine = Engine(pieces=1, piece_bytes=60 << 10)
    with engine.connect(dram_size="4m", disk_size=0) as connector:
        assert [engine.save(connector, chain(40, name)).blocks for name in range(2)] == [40, 40]
        assert 20 <= engine.load(connector, chain(40)).blocks < 40


def test_store_without_room_says_full():
    engine = Engine(blocks=2, piece_bytes=1 << 20)
    with engine.connect(dram_size="2m", disk_size=0) as connector:
        saved = engine.save(connector, chain(2))
    assert (saved.blocks, saved.reason) == (0, "full")


def test_damage_that_the_store_finds_is_called_corrupt(store):
    engine = Engine()
    with engine.connect(disk_size=0) as connector:
        engine.save(connector, chain(4))
        flip_every_page(store)
        assert engine.load(connector, chain(4)).reason == "corrupt"
        assert (engine.save(connector, chain(4)).blocks, engine.load(connector, chain(4)).blocks) == (4, 4)
