"""A prefetch brings a queued request's blocks from a later tier into DRAM."""

import threading

import pytest

import kvconnector as kvc
from kvconnector.dispatch import copies, fetch
from tests.memory_store import far
from tests.support import BLOCK, MODEL, Engine, chain, eventually

__all__ = ["far"]

SIZE = 16384


@pytest.fixture(autouse=True)
def slices_of_eight_blocks(store, far, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "local,packs")
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    monkeypatch.setattr(fetch, "first_slice", lambda job, wanted: copies.first_slice(job, wanted, 8 * SIZE))


def share(engine, prefix):
    with engine.connect(backend="packs") as connector:
        engine.save(connector, prefix)


def in_dram(connector, prefix):
    return connector.locate_async(prefix).result().by_tier.get("dram", 0)


def is_idle(connector):
    return not connector._session.live


def test_scheduler_brings_every_shards_blocks_to_dram(far):
    shards = [Engine(shard=name) for name in "abc"]
    for shard, blocks in zip(shards, (30, 21, 30), strict=True):
        share(shard, chain(blocks))
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards]) as scheduler:
        scheduler.prefetch(chain(40))
        eventually(lambda: is_idle(scheduler))
    for shard in shards:
        with shard.connect(backend="local") as worker:
            assert shard.load(worker, chain(40)).by_tier == {"dram": 21}


def test_only_the_window_and_only_what_dram_lacks_is_read(far):
    engine = Engine(window=2 * BLOCK)
    share(engine, chain(30))
    with engine.connect() as connector:
        connector.prefetch(chain(30))
        eventually(lambda: is_idle(connector))
    with engine.connect(backend="local") as alone:
        assert alone.stored(chain(30)) == [False] * 28 + [True] * 2
    engine = Engine()
    with engine.connect() as connector:
        engine.save(connector, chain(9))
    with engine.connect() as connector:
        far.counted()
        connector.prefetch(chain(9))
        eventually(lambda: is_idle(connector))
        assert not far.requests


@pytest.mark.parametrize("end", ["withdraw", "load", "close"])
def test_prefetch_returns_while_the_store_hangs_and_reads_no_more_once_it_has_ended(far, end):
    engine, reached, released = Engine(), threading.Event(), threading.Event()
    share(engine, chain(64))
    with engine.connect() as connector:
        second = far.name_of(connector, chain(64), 8)
        far.before = lambda verb, name: name == second and not reached.is_set() and (reached.set() or released.wait())
        prefetch = connector.prefetch(chain(64))
        assert reached.wait(60)
        {"withdraw": prefetch.withdraw, "load": lambda: engine.load(connector, chain(64).head(9))}.get(
            end, connector.close
        )()
        eventually(lambda: is_idle(connector))
        released.set()
    with engine.connect(backend="local") as alone:
        assert alone.lookup(chain(64)) == (9 if end == "load" else 8)


def test_queue_longer_than_dram_is_fetched_as_room_frees(far):
    engine, prompts = Engine(), [chain(24, name) for name in range(12)]
    for prompt in prompts:
        share(engine, prompt)
    with engine.connect(dram_size=128 * SIZE) as connector:
        first = connector.prefetch(prompts[0])
        eventually(lambda: is_idle(connector))
        prefetches = [first, *map(connector.prefetch, prompts[1:])]
        with pytest.raises(AssertionError):
            eventually(lambda: is_idle(connector), 0.5)
        assert in_dram(connector, prompts[0]) == 24
        for prefetch in prefetches[:-1]:
            prefetch.withdraw()
        eventually(lambda: in_dram(connector, prompts[-1]) == 24)


def test_damaged_block_ends_the_fetch_and_never_reaches_dram(far):
    engine = Engine()
    share(engine, chain(24))
    with engine.connect() as connector:
        name = far.name_of(connector, chain(24), 8)
        far.objects[name] = far.objects[name][:40_000] + b"damage" + far.objects[name][40_006:]
        connector.prefetch(chain(24))
        eventually(lambda: is_idle(connector))
    with engine.connect(backend="local") as alone:
        assert engine.load(alone, chain(24)).blocks == alone.lookup(chain(24)) == 10
