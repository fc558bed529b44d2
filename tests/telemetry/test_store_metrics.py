"""The metrics of a whole store: its room, and what every process has evicted from it."""

import os
import shutil
import threading
import time
from itertools import pairwise

import pytest
from prometheus_client import CollectorRegistry

from kvconnector.backend import StoreMetrics, store_metrics
from kvconnector.local import occupancy
from kvconnector.local.dram import ages
from kvconnector.local.index.database import Transaction
from kvconnector.settings import Settings
from tests.local import SLOT, files, query
from tests.support import Engine, chain, eventually, run

SMALL = {"dram_size": 8 * SLOT, "disk_size": 0, "eviction": "lru"}


def reader(**settings):
    (registry := CollectorRegistry()).register(StoreMetrics(Settings.load(**settings)))
    return lambda name, tier="dram", **labels: registry.get_sample_value(f"kvconnector_{name}", {"tier": tier} | labels)


def store_ids(**settings):
    (info,) = [each for each in StoreMetrics(Settings.load(**settings)).collect() if each.name.endswith("_info")]
    return {sample.labels["tier"]: sample.labels["store"] for sample in info.samples}


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(store_metrics, "_WAIT_SECONDS", 120)


@pytest.fixture
def clock(monkeypatch):
    seconds = [1_800_000_000]
    monkeypatch.setattr(ages, "now", lambda: seconds[0])
    return seconds


def test_nothing_is_shown_or_made_before_there_is_a_store(store, tmp_path):
    metrics = StoreMetrics(Settings.load(backend="local,files,valkey,mistyped", files_dir=tmp_path / "shared"))
    assert [sample for family in metrics.collect() for sample in family.samples] == []
    assert (list(store["dram"].iterdir()), list(tmp_path.iterdir())) == ([], [])


def test_every_process_sees_what_all_have_stored_and_evicted():
    read, engine = reader(), Engine()
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(6))
        assert (read("used_bytes"), read("capacity_bytes"), read("evicted_blocks_total")) == (6 * SLOT, 8 * SLOT, 0)
        engine.save(connector, chain(5, 1))
        eventually(lambda: read("evicted_blocks_total") == 3)
        run(f"(engine := Engine()).save(engine.connect(**{SMALL}), chain(4, 2))")
        assert (read("evicted_blocks_total"), read("evicted_bytes_total")) == (7, 7 * SLOT)
        assert read("used_bytes") == 8 * SLOT
        assert connector.clear()
        assert (read("used_bytes"), read("evicted_blocks_total")) == (0, 7)


def test_a_blocks_age_counts_from_its_last_use_by_any_connector(clock):
    read, engine = reader(), Engine()

    def later(seconds, work, prefix):
        clock[0] += seconds
        with engine.connect(**SMALL) as connector:
            assert work(connector, prefix).reason is None

    later(0, engine.save, chain(5))
    later(100, engine.save, chain(3, 1))
    later(4000, engine.load, chain(5))
    later(20, engine.save, chain(8, 2))
    by_bound = [read("evicted_age_seconds_bucket", le=bound) for bound in ("10.0", "30.0", "3600.0", "10800.0", "+Inf")]
    assert by_bound == [0, 5, 5, 8, 8]
    assert read("evicted_age_seconds_sum") == 5 * 20 + 3 * 4020


def test_blocks_from_before_the_times_were_kept_are_counted_without_an_age(store, clock):
    read, engine = reader(), Engine()
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(8))
    query(store["dram"], "DELETE FROM times")
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(2, 1))
    assert (read("evicted_blocks_total"), read("evicted_age_seconds_count")) == (2, 0)


def test_the_table_of_times_stays_small_and_keeps_ages_within_a_few_percent(store, clock):
    engine, seconds = Engine(), 50_000
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(1))
    query(store["dram"], "DELETE FROM times")
    every_second = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {seconds})"
    query(store["dram"], f"{every_second} INSERT INTO times SELECT i, {clock[0]} + i FROM n")
    query(store["dram"], f"UPDATE counters SET value = {seconds} WHERE name = 'tick'")
    began, clock[0] = clock[0], clock[0] + seconds + 256
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(1, 1))
    rows = query(store["dram"], "SELECT tick, second FROM times ORDER BY tick")
    assert rows[0][0] == 1 and len(rows) < 500
    for (_, second), (next_tick, _) in pairwise(rows):
        true_age = clock[0] - (began + next_tick - 1)
        assert true_age <= clock[0] - second <= true_age * 33 / 32


def test_an_evicting_save_runs_no_statement_for_the_metrics(clock, monkeypatch):
    engine, statements, execute = Engine(), [], Transaction.run
    monkeypatch.setattr("kvconnector.local.writeback._IDLE_SECONDS", 1000)
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(8))
        monkeypatch.setattr(
            Transaction, "run", lambda *given, **more: (statements.append(given[1]), execute(*given, **more))[1]
        )
        engine.save(connector, chain(4, 1))
        assert statements and not [each for each in statements if "evictions" in each or "times" in each]
        statements.clear()
        assert reader()("used_bytes") == 8 * SLOT
        assert statements and not [each for each in statements if "runs" in each]
    assert reader()("evicted_blocks_total") == 4


def test_the_disk_counts_the_blocks_of_each_deleted_segment_by_its_last_write(store):
    read, engine = reader(), Engine()
    with engine.connect(dram_size=0, disk_size="4MiB") as connector:
        engine.save(connector, chain(64))
        for path in files(store["disk"], "segment-*"):
            os.utime(path, (time.time() - 5000,) * 2)
        for name in range(1, 5):
            engine.save(connector, chain(64, name))
    ((held,),) = query(store["disk"], "SELECT sum(count) FROM runs")
    assert read("evicted_blocks_total", "disk") == read("evicted_bytes_total", "disk") / SLOT == 5 * 64 - held > 64
    young, all_ages = (read("evicted_age_seconds_bucket", "disk", le=bound) for bound in ("3600.0", "10800.0"))
    assert 0 < all_ages - young <= 64 and all_ages == 5 * 64 - held
    on_disk = sum(path.stat().st_size for path in files(store["disk"], "segment-*"))
    assert read("used_bytes", "disk") == on_disk <= read("capacity_bytes", "disk") == 4 << 20


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE evictions SET blocks = 'x'",
        "UPDATE evictions SET bucket = 99",
        "UPDATE evictions SET bytes = 9223372036854775807",
        "DROP TABLE evictions",
        "UPDATE times SET second = x'00'",
        "UPDATE times SET second = -9223372036854775807",
        "DROP TABLE times",
    ],
)
def test_damage_to_the_counts_costs_at_most_a_recompute(store, clock, harm):
    engine = Engine()
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(8))
        engine.save(connector, chain(8, 1))
    query(store["dram"], harm)
    with engine.connect(**SMALL) as connector:
        for name in range(2, 5):
            clock[0] += 300
            engine.save(connector, chain(8, name))
        assert engine.load(connector, chain(8, 4)).blocks == 8
    assert reader()("used_bytes") in (None, 8 * SLOT)


def test_a_store_that_vanishes_is_left_out_until_it_is_back(store):
    read, engine = reader(), Engine()
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(4))
    before = store_ids()
    shutil.rmtree(store["dram"] / "dram")
    assert read("used_bytes") is None
    with engine.connect(**SMALL) as connector:
        engine.save(connector, chain(2))
    assert (read("used_bytes"), store_ids()) == (2 * SLOT, before)


def test_a_store_has_one_id_under_any_path_and_another_store_another(store, tmp_path):
    (tmp_path / "link").symlink_to(store["disk"])
    for folder in (store["disk"], tmp_path / "other"):
        Engine().connect(disk_dir=folder).close()
    first, linked, other = (store_ids(disk_dir=tmp_path / name) for name in ("disk", "link", "other"))
    assert first == linked and first["dram"] == other["dram"]
    assert len({first["dram"], first["disk"], other["disk"]}) == 3


def test_a_disk_that_hangs_hides_no_other_tier_and_keeps_one_thread(monkeypatch):
    Engine().connect(dram_size=8 * SLOT).close()
    released, hung, answer = threading.Event(), [], occupancy.read

    def read_or_hang(folder):
        if folder.tier == "disk":
            hung.append(folder)
            released.wait(120)
        return answer(folder)

    monkeypatch.setattr(occupancy, "read", read_or_hang)
    monkeypatch.setattr(store_metrics, "_WAIT_SECONDS", 0.05)
    read = reader()
    try:
        eventually(lambda: read("capacity_bytes") == 8 * SLOT and hung)
        assert (read("capacity_bytes", "disk"), len(hung)) == (None, 1)
    finally:
        released.set()
    eventually(lambda: read("capacity_bytes", "disk"))


def test_the_files_tier_shows_its_use_and_makes_up_no_evictions(tmp_path):
    shared, engine = {"backend": "files", "files_dir": tmp_path / "shared"}, Engine()
    with engine.connect(**shared, files_size="64MiB") as connector:
        engine.save(connector, chain(40))
    read, packs = reader(**shared), tmp_path.glob("shared/files-*/kvp*/*/*/*")
    assert 40 * SLOT < sum(pack.stat().st_size for pack in packs) <= read("used_bytes", "files") < 42 * SLOT
    assert (read("capacity_bytes", "files"), read("evicted_blocks_total", "files")) == (64 << 20, None)
