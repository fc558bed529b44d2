"""`Prefix.limited`, by which one request opts out of saving or loading."""

import pickle

import pytest

from tests.cli import LLAMA, held, put
from tests.support import Engine, chain, eventually
from tests.tenants import content_of, traces


@pytest.mark.parametrize(("tokens", "blocks"), [(0, 0), (15, 0), (16, 1), (70, 4), (10**30, 6), (None, 6)])
def test_a_save_stores_only_the_blocks_within_max_offload_tokens(store, far, tokens, blocks):
    with (engine := Engine()).connect(LLAMA, backend="local,packs") as connector:
        limited = pickle.loads(pickle.dumps(chain(6).limited(max_offload_tokens=tokens)))
        saved = connector.save(limited, engine.compute(chain(6)))
    assert (saved.blocks, saved.reason) == (blocks, None)
    assert (held(chain(6)), held(chain(6), backend="packs")) == (blocks, blocks)
    assert traces(content_of(*store.values()), chain(6)) == blocks


def test_limits_hold_for_a_prefix_that_grows_or_is_cut():
    limited = chain(2).limited(max_offload_tokens=48).extended(range(32, 96))
    with (engine := Engine()).connect(LLAMA) as connector:
        assert connector.save(limited, engine.compute(chain(6)), 4).blocks == 0
        assert connector.save(limited.head(5), engine.ids).blocks == 3
        assert connector.save(limited.limited(), engine.ids).blocks == 6


@pytest.mark.parametrize(("tokens", "start", "blocks"), [(0, 0, 0), (40, 0, 2), (40, 3, 2), (40, 5, 1), (999, 0, 6)])
def test_max_load_tokens_counts_from_the_start_of_the_call(tokens, start, blocks):
    put(chain(6))
    with (engine := Engine()).connect(LLAMA) as connector:
        assert engine.load(connector, chain(6).limited(max_load_tokens=tokens), start).blocks == blocks
        assert (engine.memory[:, engine.ids[start + blocks :]] == 0xEE).all()
        assert connector.lookup(chain(6).limited(max_load_tokens=tokens)) == min(6, tokens // 16)


def test_opting_out_of_one_direction_leaves_the_other():
    put(chain(3).limited(max_load_tokens=0, load_tiers=[]))
    assert held(chain(3).limited(max_offload_tokens=0)) == 3


@pytest.mark.parametrize(
    ("tiers", "by_tier"),
    [
        ([], {"dram": 2}),
        (["disk"], {"dram": 2, "disk": 2}),
        (["local", "unknown"], {"dram": 2, "disk": 2}),
        (["PACKS"], {"dram": 2, "packs": 4}),
        (None, {"dram": 2, "disk": 2, "packs": 2}),
    ],
)
def test_only_dram_and_the_load_tiers_are_read(far, tiers, by_tier):
    put(chain(2), disk_size=0)
    put(chain(4), dram_size=0)
    put(chain(6), backend="packs")
    with (engine := Engine()).connect(LLAMA, backend="local,packs") as connector:
        assert connector.lookup(limited := chain(6).limited(load_tiers=tiers)) == sum(by_tier.values())
        assert engine.load(connector, limited).by_tier == by_tier


def test_a_prefetch_reads_only_the_load_tiers(far):
    put(chain(4), dram_size=0)
    put(chain(6), backend="packs")
    with Engine().connect(LLAMA, backend="local,packs") as connector:
        connector.prefetch(chain(6).limited(load_tiers=["disk"]))
        eventually(lambda: held(chain(6), disk_size=0) >= 4)
    assert held(chain(6)) == 4


@pytest.mark.parametrize(
    "limits",
    [
        {"max_offload_tokens": -1},
        {"max_offload_tokens": "5"},
        {"max_load_tokens": 1.5},
        {"load_tiers": "disk"},
        {"load_tiers": [3]},
        {"load_tiers": 3},
    ],
)
def test_a_wrong_limit_is_an_error_that_names_it(limits):
    with pytest.raises(ValueError, match=next(iter(limits))):
        chain(1).limited(**limits)
