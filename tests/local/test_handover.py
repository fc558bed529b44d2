"""A save that a decode instance waits for is admitted, and kept until it is loaded or its time is up."""

import pytest

import kvconnector as kvc
from kvconnector.local.dram import leases
from tests.local import query
from tests.support import BLOCK, Engine, chain

CAPS = {"dram_size": 100 * 4096, "disk_size": 0}


@pytest.fixture
def engine():
    return Engine(blocks=100, pieces=1, piece_bytes=16)


def flood(engine, name):
    """Save as much as the store holds, under the policy that spares nothing."""
    with engine.connect(eviction="lru", **CAPS) as connector:
        engine.save(connector, chain(100, name))
        return connector.lookup(chain(40))


def test_long_prompts_reach_a_decoder_that_is_behind_through_a_store_that_prefers_its_hot_prompts(engine):
    with engine.connect(role="prefill", **CAPS) as prefill, engine.connect(role="decode", **CAPS) as decode:
        waiting = []
        for number in range(60):
            hot = kvc.Prefix.from_tokens([number % 6, *range(8 * BLOCK - 1), *[1000 + number] * BLOCK], BLOCK)
            for prefix in (hot, chain(25, 1 + number)):
                assert prefill.save(prefix, engine.ids).reason is None
                waiting.append(prefix)
                if len(waiting) > 3:
                    assert decode.load(waiting.pop(0), engine.ids).reason is None


@pytest.mark.parametrize("stored_before", [0, 25, 40])
def test_the_whole_prompt_is_kept_after_the_prefill_has_ended_until_it_is_loaded(engine, stored_before):
    prompt = chain(40)
    with engine.connect(**CAPS) as prefill:
        engine.save(prefill, prompt.head(stored_before))
        for start, end in ((0, 10), (10, 30), (30, 40)):
            assert prefill.save(prompt.head(end), engine.compute(prompt), start, awaited=True).reason is None
    assert flood(engine, 1) == 40
    with engine.connect(**CAPS) as decode:
        engine.load(decode, chain(20))  # another request with the same beginning
    assert flood(engine, 2) == 40
    with engine.connect(**CAPS) as decode:
        assert engine.load(decode, prompt).blocks == 40
    assert flood(engine, 3) == 0


def test_two_prefills_of_one_prompt_wait_for_a_load_each(engine):
    with engine.connect(role="prefill", **CAPS) as connector:
        for _ in range(2):
            engine.save(connector, chain(40))
    for name, left in ((1, 40), (2, 0)):
        with engine.connect(**CAPS) as decode:
            engine.load(decode, chain(40))
        assert flood(engine, name) == left


def test_a_prompt_that_nobody_loads_is_kept_until_its_time_is_up(engine, monkeypatch):
    with engine.connect(role="prefill", prefetch_timeout=600, **CAPS) as prefill:
        engine.save(prefill, chain(40))
    assert flood(engine, 1) == 40
    later = leases.now() + 601_000
    monkeypatch.setattr(leases, "now", lambda: later)
    assert flood(engine, 2) == 0


def test_when_nobody_loads_the_oldest_prompts_make_room_for_the_newest(engine, store):
    with engine.connect(role="prefill", **CAPS) as prefill:
        for name in range(10):
            assert engine.save(prefill, chain(30, name)).blocks == 30
        assert [prefill.lookup(chain(30, name)) for name in range(10)] == [0] * 6 + [10, 30, 30, 30]
    assert query(store["dram"], "SELECT count(*) FROM leases") == [(3,)]


@pytest.mark.parametrize(("loaded", "left"), [(10, 40), (38, 40), (39, 0)])
def test_only_a_load_of_all_but_at_most_the_last_block_ends_a_hold(engine, loaded, left):
    prompt = chain(40)
    with engine.connect(role="prefill", **CAPS) as connector:
        engine.save(connector, prompt)
        assert engine.load(connector, prompt.head(loaded)).blocks == loaded
    assert flood(engine, 1) == left


def test_a_prompt_that_is_larger_than_dram_ends_no_other_hold():
    with (engine := Engine(blocks=120, pieces=1, piece_bytes=16)).connect(role="prefill", **CAPS) as connector:
        engine.save(connector, chain(40))
        assert engine.save(connector, chain(120, 1)).reason == "full"
        assert connector.lookup(chain(40)) == 40
