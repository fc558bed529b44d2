"""The index keeps runs of blocks, and must answer as if it kept each block by itself."""

import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvconnector as kvc
from kvconnector.local import staging
from kvconnector.local.writeback import Writeback
from kvconnector.testing.client import Client
from tests.local import check_arena, query
from tests.support import BLOCK, Engine, chain, metric

LONGEST = 200
ONLY = {"dram": {"disk_size": 0}, "disk": {"dram_size": 0}}


def branch(fork, name, blocks):
    """A chain that leaves the trunk after `fork` blocks."""
    ids = np.arange(blocks)
    ids[fork:] += 1000 * name
    return kvc.Prefix.from_tokens(ids.repeat(BLOCK), BLOCK)


def small_engine(**layout):
    return Engine(blocks=LONGEST, pieces=1, piece_bytes=16, **layout)


def rows(folder):
    return query(folder, "SELECT count(*) FROM runs")[0][0]


edges = st.sampled_from([0, 1, 5, 63, 64, 65, 100, 127, 128, 130, LONGEST])
calls = st.lists(st.tuples(st.booleans(), edges, st.integers(0, 2), edges, edges), min_size=4, max_size=12)


@pytest.mark.parametrize("tier", ONLY)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(calls)
def test_any_saves_and_removals_of_branching_chains_leave_exactly_their_blocks(store, tier, calls):
    shutil.rmtree(store[tier], ignore_errors=True)
    stored, chains = set(), []
    engine = small_engine(window=LONGEST * BLOCK)  # so that a lookup goes on past a gap
    with (client := Client(engine, **ONLY[tier])).connector as connector:
        for saves, fork, name, *ends in calls:
            start, end = sorted(ends)
            chains.append(branch(fork, name, LONGEST))
            if saves:
                assert engine.save(connector, chains[-1].head(end), start).blocks == end - start
                stored.update(chains[-1].keys[start:end])
            elif start < end:
                client.remove(chains[-1], list(range(start, end)))
                stored.difference_update(chains[-1].keys[start:end])
        for prefix in chains:
            expected = [key in stored for key in prefix.keys]
            assert connector.stored(prefix) == expected
            for start in (0, 70):
                assert engine.load(connector, prefix, start).blocks == [*expected[start:], False].index(False)
    assert query(store[tier], "SELECT count(*) FROM blocks") == [(len(stored),)]
    if tier == "dram":
        check_arena(store["dram"])


def test_a_long_chain_takes_one_row_for_each_section_in_both_tiers_however_it_is_copied(store, monkeypatch):
    monkeypatch.setattr(staging, "BATCH_BYTES", 12 * 4096)
    monkeypatch.setattr(staging, "_spare", [])
    with (engine := small_engine()).connect() as connector:
        engine.save(connector, chain(192))
    assert (rows(store["dram"]), rows(store["disk"])) == (3, 3)
    shutil.rmtree(store["dram"])
    with engine.connect() as connector:
        assert engine.load(connector, chain(192)).by_tier == {"disk": 192}
        assert engine.load(connector, chain(192)).by_tier == {"dram": 192}
    assert rows(store["dram"]) == 3


def test_a_chain_of_hashes_is_found_from_any_block(store):
    hashes = [f"block {number}" for number in range(100)]
    with (engine := small_engine()).connect() as connector:
        engine.save(connector, kvc.Prefix.from_hashes(hashes, BLOCK))
    shutil.rmtree(store["dram"])
    with engine.connect() as connector:
        for first_block in (0, 70):  # an engine may not know where in the chain its batch lies
            assert (
                engine.load(connector, kvc.Prefix.from_hashes(hashes[70:], BLOCK, first_block=first_block)).blocks == 30
            )


@pytest.mark.parametrize("eviction", ["default", "lru"])
def test_generated_blocks_evict_other_chains_and_go_before_their_prompt(eviction):
    engine = small_engine()
    with engine.connect(dram_size=100 * 4096, disk_size=0, eviction=eviction) as connector:
        engine.save(connector, chain(70, prompt_length=70 * BLOCK))
        engine.save(connector, chain(30, 1))
        for blocks in range(71, 91):
            assert engine.save(connector, chain(blocks, prompt_length=70 * BLOCK), blocks - 1).blocks == 1
        assert (connector.lookup(chain(90)), connector.lookup(chain(30, 1))) == (90, 10)
        engine.save(connector, chain(25, 2))
        assert connector.lookup(chain(90)) + connector.lookup(chain(30, 1)) == 75  # no block is cut off from its head
        assert metric(connector, "backend_faults_total", backend="local", kind="damaged") == 0


def test_a_chain_that_is_saved_block_by_block_takes_one_row_for_each_section(store, monkeypatch):
    monkeypatch.setattr(Writeback, "_work", lambda _: None)  # or it would rank the chain again, and end a run
    with (engine := small_engine()).connect(disk_size=0) as connector:
        for blocks in range(1, 101):
            assert engine.save(connector, chain(blocks, prompt_length=BLOCK), blocks - 1).blocks == 1
        assert rows(store["dram"]) <= 3  # the prompt's block is ranked apart
        assert engine.load(connector, chain(100)).blocks == 100


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 3), st.integers(0, 5)), min_size=4, max_size=20))
def test_two_engines_that_generate_the_same_blocks_store_each_once(store, steps):
    shutil.rmtree(store["dram"], ignore_errors=True)
    engine, ends, stored = small_engine(window=LONGEST * BLOCK), [58, 58], set(range(58))
    clients = [Client(engine, disk_size=0) for _ in ends]
    with clients[0].connector as first, clients[1].connector:
        engine.save(first, chain(58, prompt_length=58 * BLOCK))
        for number, count, removed in steps:
            start, end = ends[number], ends[number] + count
            grown = chain(end, prompt_length=58 * BLOCK)
            assert engine.save(clients[number].connector, grown, start).blocks == count
            stored.update(range(start, end))
            if removed < 2:
                clients[1 - number].remove(grown, [end - 1 - removed])
                stored.discard(end - 1 - removed)
            ends[number] = end
        assert first.stored(chain(max(ends))) == [place in stored for place in range(max(ends))]
    assert query(store["dram"], "SELECT count(*) FROM blocks") == [(len(stored),)]
    check_arena(store["dram"])
