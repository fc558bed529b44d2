"""What `PackedBackend` does with chains of many sections. The conformance suite's prompts mostly fit in one."""

import errno
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvconnector as kvc
from kvconnector.keyvalue.packed import packs
from kvconnector.testing import BackendConformance
from tests.cli.conftest import cli
from tests.memory_store import far
from tests.support import BLOCK, MODEL, Engine, chain, eventually

__all__ = ["cli", "far"]


@pytest.fixture(autouse=True)
def packs_alone(store, far, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "packs")


@pytest.fixture
def engine():
    return Engine(128)


@pytest.fixture
def connector(packs_alone, engine):
    with engine.connect() as connector:
        yield connector


def forked(shared, blocks, name=1):
    """A prompt that leaves `chain` after `shared` blocks."""
    return kvc.Prefix.from_tokens([*range(shared * BLOCK), *[name << 24] * ((blocks - shared) * BLOCK)], BLOCK)


def flip(far, name, at):
    data = bytearray(far.objects[name])
    data[at] ^= 1
    far.objects[name] = bytes(data)


class TestShortSections(BackendConformance):
    backend = "packs"
    test_second_process_shares_the_store_and_exits_cleanly = None  # the store is this process's dict

    @pytest.fixture(autouse=True)
    def two_blocks_each(self, far, monkeypatch):
        monkeypatch.setattr(packs, "_SECTION_BYTES", 2 * 8192)


@pytest.mark.parametrize(
    ("block_bytes", "blocks"), [(1, 2048), (8192, 2048), (640 << 10, 32), (2 << 20, 8), (16 << 20, 1), (1 << 30, 1)]
)
def test_section_lengths_are_part_of_the_format(monkeypatch, block_bytes, blocks):
    monkeypatch.undo()
    assert packs.section_blocks(block_bytes) == blocks


def test_each_section_takes_one_request_to_save_and_one_to_load(far, engine, connector):
    far.counted()
    assert engine.save(connector, chain(125)).blocks == 125
    assert far.counted() == {"get": 1, "put": 16}
    assert engine.load(connector, chain(125)).blocks == 125
    assert far.counted() == {"get": 16}
    assert engine.save(connector, chain(125)).blocks == 125
    assert far.counted() == {"get": 16}


def test_lookup_on_eight_shards_reads_few_headers_and_is_exact_at_every_fork(far):
    shards = [Engine(128, shard=str(number)) for number in range(8)]
    for shard in shards:
        with shard.connect() as connector:
            shard.save(connector, chain(128))
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards]) as scheduler:
        far.counted()
        assert (scheduler.lookup(chain(128, 1)), far.counted()) == (0, {"get": 1})
        assert (scheduler.lookup(chain(128)), far.counted()) == (128, {"get": 9})
        for shared in range(1, 128):
            assert scheduler.lookup(forked(shared, 128)) == shared
            assert (counts := far.counted()).keys() == {"get"} and counts["get"] <= 16


def test_shards_after_the_first_are_looked_up_at_once(far):
    shards = [Engine(shard=str(number)) for number in range(8)]
    for shard in shards:
        with shard.connect() as connector:
            shard.save(connector, chain(4))
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards]) as scheduler:
        far.counted()
        together = threading.Barrier(7, timeout=60)
        far.before = lambda verb, name: len(far.requests) > 1 and together.wait()
        assert scheduler.lookup(chain(4)) == 4


@pytest.mark.parametrize("fewer", [0, 3, 8, 61, 127])
def test_later_shard_with_fewer_blocks_ends_the_hit(far, fewer):
    shards = [Engine(128, shard=name) for name in "abc"]
    for shard, blocks in zip(shards, (128, fewer, 128), strict=True):
        with shard.connect() as connector:
            shard.save(connector, chain(blocks))
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards]) as scheduler:
        assert scheduler.lookup(chain(128)) == fewer


def test_pack_lost_in_the_middle_shortens_the_load_and_is_stored_again(far, engine, connector):
    engine.save(connector, chain(128))
    del far.objects[far.name_of(connector, chain(128), 40)]
    assert connector.stored(chain(128)).index(False) == 40
    assert (engine.load(connector, chain(128)).blocks, connector.lookup(chain(128))) == (40, 40)
    with engine.connect() as other:
        far.counted()
        assert (engine.save(other, chain(128)).blocks, far.counted()["put"]) == (128, 1)
    assert (connector.lookup(chain(128)), engine.load(connector, chain(128)).blocks) == (128, 128)


def test_expired_head_is_a_miss_and_saving_again_keeps_the_tail(far, engine, connector):
    engine.save(connector, chain(64))
    del far.objects[far.name_of(connector, chain(64), 0)]
    assert connector.lookup(chain(64)) == 0
    assert (engine.save(connector, chain(64)).blocks, engine.load(connector, chain(64)).blocks) == (64, 64)


def test_chain_is_not_found_whole_while_an_earlier_pack_is_missing(far, engine, connector):
    def refuse_the_third(verb, name):
        if verb == "put" and name.endswith(third):
            raise OSError(errno.ENOSPC, "no room")

    third = connector._model_scopes.scopes().full[0].stored_keys(chain(64).keys)[16].hex()
    far.before = refuse_the_third
    saved = engine.save(connector, chain(64))
    assert (saved.blocks, saved.reason) == (16, "full")
    assert connector.lookup(chain(64)) < 64


def test_writers_that_share_a_head_and_race_both_keep_their_blocks(far):
    engines, prompts = [Engine(), Engine()], [forked(3, 20, name) for name in (1, 2)]
    with engines[0].connect() as one, engines[1].connect() as other:
        both_saw_nothing, gets = threading.Barrier(2, timeout=60), []
        far.before = lambda verb, name: (
            verb == "get" and len(gets) < 2 and (gets.append(name) or both_saw_nothing.wait())
        )
        calls = [
            each.save_async(prompt, engine.compute(prompt))
            for each, engine, prompt in zip((one, other), engines, prompts, strict=True)
        ]
        assert [call.result().blocks for call in calls] == [20, 20]
        assert [engines[0].load(one, prompt).blocks for prompt in prompts] == [20, 20]


def test_section_saved_a_block_at_a_time_is_merged_into_few_packs(far, monkeypatch):
    monkeypatch.setattr(packs, "_SECTION_BYTES", 64 * 16384)
    engine = Engine()
    with engine.connect() as connector:
        for end in range(1, 65):
            assert connector.save(chain(end), engine.compute(chain(end)), end - 1).blocks == 1
            if end == 10:
                assert engine.save(connector, forked(10, 12), 10).blocks == 2
            far.counted()
            assert connector.lookup(chain(end)) == end and far.counted()["get"] <= 8
        assert (engine.load(connector, chain(64)).blocks, engine.load(connector, forked(10, 12)).blocks) == (64, 12)
        assert sum(map(len, far.objects.values())) < 4 * 64 * 16384


@pytest.mark.parametrize("harm", ["header", "block", "cut", "empty", "other pack"])
def test_damage_anywhere_is_repaired_by_one_load_and_one_save(far, engine, connector, harm):
    engine.save(connector, chain(40))
    first = far.objects[far.name_of(connector, chain(40), 0)]
    for name in (far.name_of(connector, chain(40), place) for place in (8, 32)):
        if harm in ("header", "block"):
            flip(far, name, 60 if harm == "header" else 40_000)
        else:
            far.objects[name] = {"cut": far.objects[name][:40_000], "empty": b"", "other pack": first}[harm]
    loaded = engine.load(connector, chain(40))
    assert (loaded.blocks, loaded.reason) == (10 if harm in ("block", "cut") else 8, "corrupt")
    with engine.connect() as other:
        assert engine.save(other, chain(40)).blocks == 40
    assert engine.load(connector, chain(40)).blocks == 40


def test_damaged_pack_is_deleted_where_it_cannot_be_rewritten(far, engine, connector):
    def full(verb, name):
        if verb == "put":
            raise OSError(errno.ENOSPC, "no room")

    engine.save(connector, chain(8))
    flip(far, far.name_of(connector, chain(8), 0), 40_000)
    far.before = full
    assert (engine.load(connector, chain(8)).blocks, far.objects) == (2, {})


def test_packs_are_renewed_from_the_tail_to_the_head_also_before_the_calls_start(far, engine, connector):
    for start, end in ((0, 3), (3, 20)):
        engine.save(connector, chain(end), start)
    names = [far.name_of(connector, chain(20), place) for place in (16, 8, 3, 0)]
    eventually(lambda: far.renewed[-4:] == names)
    far.renewed.clear()
    assert engine.load(connector, chain(20), 17).blocks == 3
    eventually(lambda: far.renewed == names)


def test_commands_name_count_verify_and_clear_each_model(cli, far, engine):
    for name, blocks in (("llama", 20), ("qwen", 9)):
        with engine.connect(kvc.ModelIdentity(name, name=name)) as connector:
            engine.save(connector, chain(blocks))
    assert {row["model"] for row in cli("stats", "--json").json["identities"]} == {"llama", "qwen"}
    assert cli("stats", "--json").json["tiers"][0]["blocks"] == 29
    flip(far, far.name_of(connector, chain(9), 0), 40_000)
    assert cli("verify").fails_with("1 bad block,")
    assert (cli("verify", "--drop").status, cli("verify").status) == (0, 0)
    assert cli("clear", "--model", "qwen", "--yes").status == 0
    assert cli("stats", "--json").json["tiers"][0]["blocks"] == 20


_paths = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=30)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(_paths, st.integers(0, 29)), min_size=1, max_size=10))
def test_saves_from_any_start_on_any_branch_are_loaded_to_the_block(far, engine, connector, saves):
    far.objects.clear()
    stored, asked = set(), []
    for path, start in saves:
        prefix, start = kvc.Prefix.from_tokens([t for t in path for _ in range(BLOCK)], BLOCK), start % len(path)
        assert engine.save(connector, prefix, start).blocks == len(path) - start
        stored.update(prefix.keys[start:])
        asked += [(prefix, 0), (prefix, start), (prefix, start // 2)]
    for prefix, start in asked:
        expected = [*(key in stored for key in prefix.keys[start:]), False].index(False)
        assert engine.load(connector, prefix, start).blocks == expected


def test_conversation_that_forks_at_every_turn_stays_in_few_packs_and_keeps_every_branch(far, monkeypatch):
    monkeypatch.setattr(packs, "_SECTION_BYTES", 256 * 16384)
    engine, said, branches = Engine(256), [], []
    with engine.connect() as connector:
        for turn in range(60):
            said += [turn] * 3 * BLOCK
            branches.append(kvc.Prefix.from_tokens(said + [1000 + turn] * 2 * BLOCK, BLOCK))  # dropped next turn
            assert engine.save(connector, branches[-1], 3 * turn).blocks == 5
            far.counted()
            assert connector.lookup(branches[-1]) == 3 * turn + 5 and far.counted()["get"] < 10
        assert [engine.load(connector, branch).blocks for branch in branches] == list(range(5, 183, 3))


def test_lookup_that_fails_within_a_section_counts_the_packs_before(far, engine, connector):
    def refuse(verb, name):
        if name == second:
            raise TimeoutError

    for start, end in ((0, 5), (5, 7)):
        engine.save(connector, chain(end), start)
    second, far.before = far.name_of(connector, chain(7), 5), refuse
    assert connector.lookup(chain(7)) == 5


@pytest.mark.parametrize(
    ("asked", "last_cut_of_one_shard", "found", "most"), [(128, 128, 128, 17), (100, 128, 40, 32), (128, 40, 40, 160)]
)
def test_window_groups_are_asked_only_for_the_last_cut(far, asked, last_cut_of_one_shard, found, most):
    layouts = []
    for number in range(8):
        cuts = (40, last_cut_of_one_shard if number == 5 else 128)
        for engine in (Engine(128, shard=str(number), window=4 * BLOCK), Engine(128, shard=str(number))):
            held = [not engine.cache.layout.window or any(0 < cut - at <= 4 for cut in cuts) for at in range(128)]
            table = [block if is_held else None for block, is_held in zip(engine.ids, held, strict=True)]
            with engine.connect() as connector:
                assert connector.save(chain(128), table).blocks == 128
            layouts.append(engine.cache.layout)
    with kvc.connect(MODEL, layouts) as scheduler:
        far.counted()
        assert (scheduler.lookup(chain(128, 1)), far.counted()) == (0, {"get": 1})
        assert scheduler.lookup(forked(asked, 128)) == found
        assert far.counted()["get"] <= most + 9 * (asked < 128)
