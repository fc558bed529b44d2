"""The v2 calls: which lengths can be restored when side pools have gaps."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer

from tests.plugins.sglang.harness import WINDOW, serving, tokens


def put(rank, pool, keys):
    transfer = PoolTransfer(pool, rank.compute(pool, keys), keys=keys)
    assert rank.storage.batch_set_v2([transfer]) == {pool: [True] * len(keys)}


def test_a_hit_ends_at_the_last_state_before_which_the_window_is_whole(model):
    with serving(model, sides=["swa", "mamba"]) as rank:
        rank.backup(tokens(4))
        rank.backup(tokens(8))
        rank.backup(tokens(12), without=["swa"])
        rank.backup(tokens(14), without=["mamba"])
        assert [rank.prefetch(tokens(pages)) for pages in (3, 4, 7, 8, 13)] == [0, 4, 4, 8, 8]
        assert rank.query(tokens(14)).pool_storage_result.restorable_prefix_pages == [4, 8]


def test_a_missing_indexer_page_ends_the_hit(model):
    with serving(model, kind="mla", sides=["indexer"]) as rank:
        rank.backup(tokens(3))
        rank.backup(tokens(6), without=["indexer"])
        assert rank.prefetch(tokens(6)) == 3


def test_a_pool_of_block_groups_allows_only_the_ends_of_leading_groups(model):
    with serving(model, sides=["indexer"]) as rank:
        rank.backup(tokens(14), without=["indexer"])
        keys = rank.keys(tokens(14))
        put(rank, "indexer", [keys[2], keys[5], keys[11]])
        groups = PoolTransfer("indexer", hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=3, group_pages=1)
        assert rank.storage.batch_exists_v2(keys, [groups]).restorable_prefix_pages == [3, 6]


def test_a_pool_that_comes_twice_in_one_call_is_answered_for_both(model):
    with serving(model, sides=["swa"]) as rank:
        keys = rank.keys(tokens(5))
        put(rank, "swa", keys[3:])
        first, second = rank.scribbled("swa", 4).split(2 * rank.page)
        found = rank.storage.batch_get_v2(
            [PoolTransfer("swa", first, keys=keys[:2]), PoolTransfer("swa", second, keys=keys[3:])]
        )
        assert found == {"swa": [False, False, True, True]}
        rank.check("swa", keys[3:], second)


def test_a_pool_whose_pages_have_no_addresses_is_refused_by_name(model):
    with serving(model, sides=["mamba"]) as rank:
        rank.hosts["mamba"].slot_state_device_tensors = [object()]
        with pytest.raises(ValueError, match=r"mamba pool \(MambaPoolHost"):
            rank.storage.register_mem_host_pool_v2(rank.hosts["mamba"], "mamba")


def test_lookups_agree_with_sglangs_file_backend_on_any_gaps(model, monkeypatch, tmp_path):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "files"))
    sides, places, names = ["swa", "mamba", "indexer"], st.sets(st.integers(0, 9), max_size=3), iter(range(1000))
    with serving(model, sides=sides) as ours, serving(model, sides=sides, backend="file", extra={}) as theirs:

        @settings(max_examples=25, suppress_health_check=list(HealthCheck))
        @given(st.integers(1, 10), st.fixed_dictionaries(dict.fromkeys(sides, places)))
        def agree(pages, gaps):
            token_ids = tokens(10, next(names))
            keys, answers = ours.keys(token_ids), []
            transfers = [
                PoolTransfer("swa", keys=keys[-WINDOW:], hit_policy=PoolHitPolicy.TRAILING_PAGES),
                PoolTransfer("mamba", keys=keys[-1:], hit_policy=PoolHitPolicy.TRAILING_PAGES),
                PoolTransfer("indexer"),
            ]
            for rank in (ours, theirs):
                rank.backup(token_ids[: pages * rank.page], without=sides)
                for pool in sides:
                    put(rank, pool, [key for place, key in enumerate(keys) if place not in gaps[pool]])
                found = rank.storage.batch_exists_v2(keys, transfers)
                answers.append((found.kv_hit_pages, found.restorable_prefix_pages))
            assert answers[0] == answers[1]

        agree()
