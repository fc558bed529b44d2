"""The learned policy in the real store."""

import random
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.eviction.history import Mark
from tests.eviction.workloads import chat, documents, hit_rate, random_returns, recent
from tests.local import query
from tests.support import BLOCK, MODEL, Engine, chain

PAGE = 4096


def prompt(ids, generated=0):
    tokens = np.repeat([*ids, *range(10**6, 10**6 + generated)], BLOCK)
    return kvc.Prefix.from_tokens(tokens, BLOCK, prompt_length=len(ids) * BLOCK)


def small_engine(**layout):
    return Engine(blocks=128, pieces=1, piece_bytes=8, **layout)


def serve(engine, connector, trace):
    hits = 0
    for ids in trace:
        loaded = connector.load(prompt(ids), engine.ids).blocks
        connector.save(prompt(ids), engine.ids, loaded)
        hits += loaded
    return hits / sum(map(len, trace))


def serve_groups(trace, shards, saved, **settings):
    """Serve `trace` with a full and a window group on each shard. The latter saves the last `saved` blocks."""
    engines = [
        [small_engine(shard=str(shard), group=str(window), window=window) for window in (None, 2 * BLOCK)]
        for shard in range(shards)
    ]
    layouts, table, hits = [engine.cache.layout for pair in engines for engine in pair], engines[0][0].ids, 0
    with kvc.connect(MODEL, layouts, disk_size=0, **settings) as scheduler:
        workers = [scheduler.with_cache([engine.cache for engine in pair]) for pair in engines]
        for ids in trace:
            found, dropped = scheduler.lookup(prompt(ids)), max(0, len(ids) - saved)
            for worker in workers * bool(found):
                assert worker.load(prompt(ids).head(found), [table, table]).blocks == found
            for worker in workers:
                worker.save(prompt(ids), [table, [None] * dropped + table[dropped:]], found)
            hits += found
    return hits / sum(map(len, trace))


def marks(store):
    return [Mark(*np.frombuffer(row[0], "<i8").tolist()) for row in query(store["dram"], "SELECT fields FROM marks")]


@pytest.mark.parametrize(("policy", "workload"), [("default", chat), ("default", documents), ("lru", chat)])
def test_the_real_store_gets_the_hits_that_replay_gives(policy, workload):
    engine, trace = small_engine(), workload(300)
    with engine.connect(dram_size=100 * PAGE, disk_size=0, eviction=policy) as connector:
        assert serve(engine, connector, trace) == hit_rate(trace, policy, 100)
    assert hit_rate(trace, "default", 100) > hit_rate(trace, "lru", 100)


@pytest.mark.parametrize("policy", ["default", "lru"])
def test_ranks_that_take_turns_in_any_order_hit_as_much_as_one_cache(policy):
    trace, chance, hits = chat(200), random.Random(0), 0
    engines = [small_engine(shard=str(shard)) for shard in range(3)]
    with ExitStack() as stack:
        settings = {"dram_size": 3 * 100 * PAGE, "disk_size": 0, "eviction": policy}
        ranks = [stack.enter_context(engine.connect(**settings)) for engine in engines]
        for ids in trace:
            hits += (found := min(rank.lookup(prompt(ids)) for rank in ranks))
            for rank in chance.sample(ranks, 3) * bool(found):
                rank.load(prompt(ids).head(found), engines[0].ids)
                rank._session.operations.tiers[0].unguarded()._writeback.commit_deferred(lambda: 60)
            for rank in chance.sample(ranks, 3):
                rank.save(prompt(ids), engines[0].ids, found)
    # Each process fits the model at moments of its own.
    assert hits / sum(map(len, trace)) >= hit_rate(trace, policy, 100) - 0.01 * (policy != "lru")


@pytest.mark.parametrize(
    "harm", ["ranking = 'text'", "ranking = '[0, 0, 5, 1e30]'", "scopes = 7", "bytes = -1", "at = 'x', family = x'00'"]
)
def test_a_shard_ranks_a_call_itself_where_anothers_ranking_is_damaged(store, harm):
    first, second = small_engine(shard="0"), small_engine(shard="1")
    with first.connect(disk_size=0) as connector:
        first.save(connector, chain(5))
        query(store["dram"], f"UPDATE siblings SET {harm}")
        other = connector.with_cache(second.cache)
        assert second.save(other, chain(5)).blocks == first.load(connector, chain(5)).blocks == 5


@pytest.mark.parametrize(
    ("workload", "requests", "shards", "saved", "pages", "gain"),
    [
        (random_returns, 800, 1, 3, 400, -0.005),
        pytest.param(random_returns, 1500, 1, 128, 600, -0.005, marks=pytest.mark.slow),
        pytest.param(random_returns, 600, 8, 128, 4800, -0.005, marks=pytest.mark.slow),
        pytest.param(chat, 400, 8, 128, 3200, 0.05, marks=pytest.mark.slow),
    ],
)
def test_shards_with_a_window_group_keep_up_with_lru(store, workload, requests, shards, saved, pages, gain):
    ours, lru = (
        serve_groups(
            workload(requests), shards, saved, dram_size=pages * PAGE, dram_dir=store["dram"] / name, eviction=name
        )
        for name in ("default", "lru")
    )
    assert ours >= lru + gain


def test_a_loss_to_lru_that_one_connector_has_seen_binds_the_next(store):
    engine, trace = small_engine(), random_returns(60)
    with engine.connect(dram_size=200 * PAGE, disk_size=0) as connector:
        serve(engine, connector, chat(150, first_id=10**5))
    slot, latest = max(enumerate(marks(store)), key=lambda item: item[1].serial)
    assert latest.credit > 0
    in_debt = np.array(latest._replace(credit=-(1 << 60)), "<i8")
    query(store["dram"], f"UPDATE marks SET fields = x'{in_debt.tobytes().hex()}' WHERE slot = {slot}")
    with engine.connect(disk_size=0) as connector:
        serve(engine, connector, trace)
    assert all(mark.credit < 0 for mark in marks(store) if mark.born > latest.born)


def test_what_one_connector_has_seen_guides_the_next():
    engine, trace = small_engine(), chat(500)
    with engine.connect(dram_size=200 * PAGE, disk_size=0) as connector:
        serve(engine, connector, trace[:400])
    hits = 0
    for first in range(400, 500, 10):  # too short a life to learn anything alone
        with engine.connect(disk_size=0) as connector:
            hits += serve(engine, connector, trace[first : first + 10]) * sum(map(len, trace[first : first + 10]))
    lru = [hit_rate(some, "lru", 200) * sum(map(len, some)) for some in (trace, trace[:400])]
    assert hits > 2 * (lru[0] - lru[1])


@pytest.mark.parametrize("window", [None, 64])
def test_the_calls_of_one_request_count_as_one_turn(store, window):
    """An engine loads a prompt's head, saves its prefill in chunks, and then what it generates."""
    engine = small_engine(window=window)
    with engine.connect(disk_size=0) as connector:
        for blocks, stored in ((11, 0), (23, 14), (37, 26)):
            ids = [*range(11), *range(10**6, 10**6 + 3), *range(50, 59), *range(10**6, 10**6 + 3), *range(11)][:blocks]
            assert connector.load(prompt(ids).head(stored), engine.ids).blocks == stored
            for start, end in (
                (stored, blocks - 4),
                (blocks - 4, blocks),
                (blocks, blocks + 1),
                (blocks + 1, blocks + 3),
            ):
                connector.save(prompt(ids, 3).head(end), engine.ids, start)
    assert [(mark.born, mark.returned, mark.turns) for mark in marks(store) if mark.turns] == [
        (1, 2, 1),
        (2, 3, 2),
        (3, 0, 3),
    ]


def test_a_large_save_that_will_not_come_back_spares_those_that_do():
    engine = small_engine()
    with engine.connect(dram_size=64 * PAGE, disk_size=0) as connector:
        regular, scans = list(range(30)), ([name << 10] * 50 for name in range(1, 100))
        serve(engine, connector, [ids for _ in range(8) for ids in (*islice(scans, 9), regular)])
        assert connector.save(prompt(next(scans)), engine.ids) == kvc.Transfer(34, 544, {"dram": 34}, "full")
        assert connector.lookup(prompt(regular)) == 30


def test_saving_the_middle_of_a_chain_keeps_its_head():
    engine, hashes = small_engine(), [f"block {number}" for number in range(8)]
    with engine.connect(dram_size=12 * PAGE, disk_size=0) as connector:
        connector.save(kvc.Prefix.from_hashes(hashes[:4], BLOCK), engine.ids)
        connector.save(chain(4, 1), engine.ids)
        connector.save(kvc.Prefix.from_hashes(hashes[4:], BLOCK, first_block=4, parent=hashes[3]), engine.ids)
        connector.save(chain(6, 2), engine.ids)
        assert connector.lookup(kvc.Prefix.from_hashes(hashes, BLOCK)) == 6


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_history_costs_no_save(store, seed):
    engine, chooser = small_engine(), np.random.default_rng(seed)
    with engine.connect(dram_size=100 * PAGE, disk_size=0) as connector:
        serve(engine, connector, chat(40))
    for slot, mark in enumerate(marks(store)):
        fields = np.array(mark, "<i8")
        fields[chooser.integers(len(mark))] ^= np.int64(1) << chooser.integers(64)
        query(store["dram"], f"UPDATE marks SET fields = x'{fields.tobytes().hex()}' WHERE slot = {slot}")
    with engine.connect(disk_size=0) as connector:
        assert serve(engine, connector, chat(40)) > 0
        assert connector.save(chain(4, 9), engine.ids).blocks == 4
        assert not any(family.samples for family in connector.metrics.collect() if "faults" in family.name)


def test_lru_outranks_what_the_default_policy_left():
    engine = small_engine()
    with engine.connect(dram_size=200 * PAGE, disk_size=0) as connector:
        serve(engine, connector, chat(150))
    trace = recent(40, first_id=10**5)
    with engine.connect(disk_size=0, eviction="lru") as connector:
        assert serve(engine, connector, trace) == hit_rate(trace, "lru", 200)
