import pytest

import kvconnector as kvc
from tests.support import MODEL, Engine, chain


def save(connector, engines, prefix, holes=()):
    """Save every group, leaving out the places in `holes` from the last one."""
    tables = [list(engine.compute(prefix)) for engine in engines]
    for place in holes:
        tables[-1][place] = None
    saved = connector.save(prefix, tables)
    for engine in engines:
        engine.memory[:] = 0xEE
    return saved


def test_a_hit_needs_every_shard_and_each_reads_its_own_bytes():
    ranks = [Engine(shard=f"heads {rank} of 2") for rank in range(2)]
    layouts = [kvc.Layout.from_json(rank.cache.layout.to_json()) for rank in ranks]
    with kvc.connect(MODEL, layouts) as scheduler, ranks[0].connect() as first, ranks[1].connect() as second:
        ranks[0].save(first, chain(6))
        assert scheduler.lookup(chain(6)) == 0
        ranks[1].save(second, chain(4))
        assert scheduler.lookup(chain(6)) == 4
        assert (ranks[0].load(first, chain(4)).blocks, ranks[1].load(second, chain(4)).blocks) == (4, 4)
        with pytest.raises(ValueError, match="only look up"):
            scheduler.load(chain(4), range(4))


def test_five_blocks_can_be_restorable_when_four_are_not():
    engines = full, window = Engine(), Engine(window=31, group="window")
    with kvc.connect(MODEL, [full.cache, window.cache]) as connector:
        assert save(connector, engines, chain(5), holes=range(3)).blocks == 5
        assert [connector.lookup(chain(9), limit=limit) for limit in (3, 4, 5, 9)] == [0, 0, 5, 5]
        assert connector.stored(chain(6)) == [False, False, False, True, True, False]
        assert connector.load(chain(4), [full.ids, window.ids]).blocks == 0
        assert connector.load(chain(9), [full.ids, window.ids]) == kvc.Transfer(5, 80, {"dram": 5}, "miss")
    assert full.holds(chain(5), range(5))
    assert window.holds(chain(5), [3, 4])


def test_a_window_group_loads_only_its_window():
    engines = full, window = Engine(), Engine(window=17, group="window")
    with kvc.connect(MODEL, [full.cache, window.cache]) as connector:
        save(connector, engines, chain(6))
        assert connector.load(chain(6), [full.ids, window.ids]).blocks == 6
        assert connector.load(chain(6), [full.ids, [*[None] * 5, window.ids[5]]]).blocks == 0
    assert window.holds(chain(6), [4, 5])
    assert (window.memory[:, window.ids[:4]] == 0xEE).all()


def test_attention_without_its_recurrent_state_is_no_hit():
    attention, state = Engine(), Engine(window=1, group="mamba", block_size=64)
    with attention.connect() as alone:
        attention.save(alone, chain(12))
    with kvc.connect(MODEL, [attention.cache, state.cache]) as connector:
        assert connector.lookup(chain(12)) == 0
        save(connector, (attention, state), chain(12), holes=[0, 2])
        assert connector.lookup(chain(12)) == 8
        assert connector.load(chain(12), [attention.ids, state.ids]).tokens == 128
    assert state.holds(chain(12), [1])


def test_groups_with_different_block_sizes_cut_where_all_can():
    engines = Engine(block_size=32), Engine(block_size=48, group="other")
    with kvc.connect(MODEL, [engine.cache for engine in engines]) as connector:
        assert save(connector, engines, chain(17)) == kvc.Transfer(12, 192, {"dram": 12}, None)
        assert (connector.lookup(chain(17)), connector.lookup(chain(11))) == (12, 6)
        assert connector.load(chain(17), [engine.ids for engine in engines], start=6).tokens == 96
        with pytest.raises(ValueError, match="multiple of 6"):
            connector.load(chain(17), [engine.ids for engine in engines], start=2)
    assert engines[0].holds(chain(17), [3, 4, 5])
    assert engines[1].holds(chain(17), [2, 3])


def test_a_side_buffer_missing_from_block_five_ends_the_load_there():
    main, side = Engine(), Engine(group="indexer", pieces=1)
    with kvc.connect(MODEL, [main.cache, side.cache]) as connector:
        main.save(connector.with_cache(main.cache), chain(8))
        side.save(connector.with_cache(side.cache), chain(5))
        side.save(connector.with_cache(side.cache), chain(8), start=6)
        assert connector.load(chain(8), [main.ids, side.ids]) == kvc.Transfer(5, 80, {"dram": 5}, "miss")


def test_two_groups_that_would_share_keys_are_refused():
    with pytest.raises(ValueError, match="same layout"):
        kvc.connect(MODEL, [Engine().cache, Engine().cache])
