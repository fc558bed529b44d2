"""A damaged, emptied, paused or dead store costs pages, and never a thread of the controller."""

import mmap

import pytest

from tests.plugins.mooncake.support import kill, paused
from tests.plugins.sglang.harness import serving, tokens
from tests.support import eventually, raise_time_floors

PROMPT = tokens(8)


@pytest.fixture(autouse=True)
def no_disk(monkeypatch, store):
    monkeypatch.setenv("KVC_DISK_SIZE", "0")


def damage(store, rank, pool, key):
    """Flip one bit of a page where it lies in the store."""
    sought = rank.content(pool, key)[:32].numpy().tobytes()
    (arena,) = store["dram"].rglob("arena")
    with arena.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        at = memory.find(sought)
        assert at >= 0
        memory[at] ^= 1


@pytest.mark.parametrize(("sides", "pool"), [([], "kv"), (["indexer"], "indexer")])
def test_a_corrupt_page_shortens_the_hit_until_it_is_written_again(model, store, sides, pool):
    with serving(model, sides=sides) as rank:
        rank.backup(PROMPT)
        damage(store, rank, pool, rank.keys(PROMPT)[5])
        assert rank.prefetch(PROMPT) == 5
        assert (rank.backup(PROMPT), rank.prefetch(PROMPT)) == (8, 8)


def test_a_corrupt_window_page_falls_back_to_an_earlier_window(model, store):
    with serving(model, sides=["swa"]) as rank:
        rank.backup(tokens(3))
        rank.backup(PROMPT)
        damage(store, rank, "swa", rank.keys(PROMPT)[6])
        assert [rank.prefetch(PROMPT), rank.prefetch(PROMPT)] == [0, 3]


def test_pages_evicted_after_the_query_shorten_the_hit(model, monkeypatch):
    monkeypatch.setenv("KVC_DRAM_SIZE", "16MB")
    large = {"layers": 8, "heads": 8, "dim": 128, "pages": 24}  # 512 KiB a page
    with serving(model, **large) as rank:
        assert rank.backup(tokens(20)) == 20
        found = rank.query(tokens(20))
        assert len(found.hash_value) == 20
        assert rank.backup(tokens(20, 1)) == 20
        assert 0 < rank.fetch(found) < 20


def test_clear_removes_this_namespace_only(model, monkeypatch):
    with serving(model) as other:
        monkeypatch.setenv("KVC_NAMESPACE", "ours")
        with serving(model, sides=["swa"]) as rank:
            assert (other.backup(PROMPT), rank.backup(PROMPT)) == (8, 8)
            assert rank.controller.clear_storage_backend()
            assert (other.prefetch(PROMPT), rank.prefetch(PROMPT)) == (8, 0)


def test_transfers_show_in_sglangs_metrics_once(model):
    with serving(model) as rank:
        rank.backup(PROMPT)
        rank.prefetch(tokens(5))
        stats = rank.storage.get_stats()
        assert (stats.backup_pgs, stats.prefetch_pgs, rank.storage.get_stats().backup_pgs) == ([8], [5], [])
        assert min(stats.backup_bandwidth + stats.prefetch_bandwidth) > 0


@pytest.mark.parametrize("sides", [[], ["swa"]])
def test_a_paused_then_dead_store_ends_no_thread_and_hits_resume(model, cluster, monkeypatch, caplog, sides):
    monkeypatch.setenv("KVC_TIMEOUT", "2")
    raise_time_floors(monkeypatch.setattr)
    with serving(model, sides=sides) as rank:
        eventually(lambda: rank.backup(PROMPT) == 8)
        found = eventually(lambda: (operation := rank.query(PROMPT)).hash_value and operation)
        with paused(cluster.holder.pid):
            assert rank.fetch(found) == 0
            kill(cluster.holder)
        kill(cluster.master)
        assert (rank.prefetch(PROMPT), rank.backup(tokens(8, 1))) == (0, 0)
        assert rank.controller.dead_storage_workers() == []
        cluster.restart_master()
        cluster.restart_holder()
        eventually(lambda: rank.backup(PROMPT) == rank.prefetch(PROMPT) == 8, 90)
    assert not [record for record in caplog.records if record.exc_info]
