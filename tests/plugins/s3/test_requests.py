"""Counts the requests for a prompt of 32,768 tokens on 8 shards."""

import pytest

import kvconnector as kvc
from kvconnector.keyvalue.packed import packs
from tests.support import BLOCK, MODEL, Engine, chain

BLOCKS, SHARDS = 2048, 8


def gets(proxy):
    """The number of requests since the last call, all of which must be reads of an object's beginning."""
    taken = proxy.take()
    assert all(each.method == "GET" and not each.query and "bytes=0-" in each.headers["range"] for each in taken)
    return len(taken)


def test_a_lookup_takes_few_requests_and_never_lists(proxy, monkeypatch):
    """The blocks are tiny, but are packed 32 to an object, as those of 640 KiB are."""
    real = packs.section_blocks
    monkeypatch.setattr(packs, "section_blocks", lambda size: real(640 << 10 if size == 16 else size))
    engines = [Engine(BLOCKS, 1, 16, shard=str(shard)) for shard in range(SHARDS)]
    with engines[0].connect() as rank:
        for engine in engines:
            assert rank.with_cache(engine.cache).save(chain(BLOCKS), engine.ids).blocks == BLOCKS
    with kvc.connect(MODEL, [engine.cache.layout for engine in engines]) as scheduler:
        proxy.take()
        assert (scheduler.lookup(chain(BLOCKS, 1)), gets(proxy)) == (0, 1)
        assert scheduler.lookup(chain(BLOCKS)) == BLOCKS
        assert gets(proxy) <= 10
        for shared in (1, 31, 32, 33, 64, 100, 128, 777, 1024, 1500, 2016, 2047):
            tokens = [*range(shared * BLOCK), *[7] * ((BLOCKS - shared) * BLOCK)]
            assert scheduler.lookup(kvc.Prefix.from_tokens(tokens, BLOCK)) == shared
            assert gets(proxy) <= 32, shared


@pytest.mark.parametrize("blocks", [160, pytest.param(BLOCKS, marks=pytest.mark.slow)])
def test_a_save_and_a_load_take_at_most_one_request_for_every_16_mib(proxy, blocks):
    engine, most = Engine(blocks, 160, 4096), blocks * (640 << 10) // (16 << 20)
    with engine.connect() as connector:
        proxy.take()
        assert engine.save(connector, chain(blocks)).blocks == blocks
        assert len(saving := proxy.take()) <= most
        assert not any(each.is_listing for each in saving)
        assert engine.load(connector, chain(blocks)).blocks == blocks
        assert gets(proxy) <= most
