import threading

import numpy as np
import pytest

import kvconnector as kvc
from tests.support import Engine, chain, metric, run


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def connector(engine):
    with engine.connect() as connector:
        yield connector


def test_a_second_process_loads_what_the_first_saved(engine, connector):
    assert engine.save(connector, chain(8)) == kvc.Transfer(8, 128, {"dram": 8}, None)
    code = "engine = Engine()\nwith engine.connect() as c: print(c.lookup(chain(9)), engine.load(c, chain(9)))"
    assert run(code).strip() == "8 Transfer(blocks=8, tokens=128, by_tier={'dram': 8}, reason='miss')"


def test_async_calls_give_futures(engine, connector):
    assert connector.save_async(chain(8), engine.compute(chain(8))).result().blocks == 8
    engine.memory[:] = 0
    assert connector.lookup_async(chain(8)).result() == 8
    assert connector.load_async(chain(8), engine.ids).result().blocks == 8
    assert engine.holds(chain(8), range(8))


def test_start_skips_blocks_and_counts_from_there(engine, connector):
    assert engine.save(connector, chain(8), start=3).blocks == 5
    assert (connector.lookup(chain(8)), connector.lookup(chain(8), start=3, limit=7)) == (0, 4)
    assert engine.load(connector, chain(8), start=4) == kvc.Transfer(4, 64, {"dram": 4}, None)
    assert (engine.memory[:, engine.ids[:4] + engine.ids[8:]] == 0xEE).all()


@pytest.mark.parametrize(("blocks", "start"), [(0, 0), (4, 4), (4, 9), (4, 2**63)])
def test_nothing_to_move_is_no_failure_and_no_negative_count(engine, connector, blocks, start):
    nothing = kvc.Transfer(0, 0, {}, None)
    assert connector.save(chain(blocks), [], start) == connector.load(chain(blocks), [], start) == nothing
    assert connector.lookup(chain(blocks), start=start) == 0


@pytest.mark.parametrize("table", [range(3), np.arange(3), (0, 1, 2, 2, -7, "ignored"), [[0, 1, 2]]])
def test_a_block_table_is_any_sequence_and_its_surplus_is_ignored(connector, table):
    assert connector.save(chain(3), table).blocks == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([0, 1], "2 entries for 3 blocks"),
        ([0, 1, 1], "1 is repeated"),
        ([0, 1, 64], "64 is not an integer from 0 to 63"),
        ([0, -1, 2], "-1 is not"),
        ([0, 1.0, 2], "1.0 is not"),
        ([0, None, 2], "holes"),
        (None, "sequence"),
        (np.array(1), "sequence"),
    ],
)
@pytest.mark.parametrize("call", ["load", "save", "load_async", "save_async"])
def test_a_bad_block_table_raises_before_anything_moves(engine, connector, call, table, message):
    with pytest.raises(ValueError, match=message):
        getattr(connector, call)(chain(3), table)
    assert connector.lookup(chain(3)) == 0


def test_other_mistakes_are_named(engine, connector):
    with pytest.raises(ValueError, match="blocks of 32 tokens"):
        connector.lookup(kvc.Prefix.from_tokens(range(64), 32))
    with pytest.raises(ValueError, match="must be a Prefix"):
        connector.save([1, 2, 3], [0])
    with pytest.raises(ValueError, match="start"):
        connector.load(chain(2), [0, 1], -1)
    with pytest.raises(ValueError, match="timeout"):
        connector.load(chain(2), [0, 1], timeout=0)
    with pytest.raises(ValueError, match="ModelIdentity"):
        kvc.connect("a name", engine.cache)
    connector.close()
    with pytest.raises(ValueError, match="closed"):
        connector.lookup(chain(2))


@pytest.mark.parametrize(("cache_output", "blocks"), [("on", 3), ("off", 2)])
def test_generated_tokens_are_saved_only_with_output_caching(cache_output, blocks):
    engine, prefix = Engine(block_size=64), kvc.Prefix.from_tokens(range(210), 64, prompt_length=150)
    with engine.connect(cache_output=cache_output) as connector:
        saved = engine.save(connector, prefix)
        assert (saved.blocks, saved.tokens, saved.reason) == (blocks, blocks * 64, None)
        assert connector.lookup(prefix) == blocks


@pytest.mark.parametrize(
    ("matched", "given_back", "by_tier"),
    [(4, 1, {"dram": 2, "disk": 1}), (10, 1, {"dram": 2, "disk": 7}), (4, 3, {"dram": 1}), (4, 4, {})],
)
def test_a_roll_back_takes_blocks_from_the_tiers_that_supplied_them(engine, matched, given_back, by_tier):
    with engine.connect(dram_size=2 * engine.cache.layout.block_bytes) as connector:
        engine.save(connector, chain(matched))
        kept = engine.load(connector, chain(matched)).head(matched - given_back)
    assert (kept.by_tier, kept.tokens) == (by_tier, 16 * (matched - given_back))


def test_metrics_count_reuse_after_the_roll_back(engine, connector):
    prefix = kvc.Prefix.from_tokens(range(130), 16, media=[kvc.Media(40, 60, "image")])
    engine.save(connector, prefix.head(5))
    connector.lookup(prefix)
    engine.load(connector, prefix)
    assert (metric(connector, "tokens_asked_total"), metric(connector, "tokens_matched_total")) == (128, 80)
    assert metric(connector, "tokens_loaded_total", tier="dram") == 80
    assert metric(connector, "tokens_reused_total", tier="dram") == 32
    assert metric(connector, "cut_short_total", operation="load", reason="miss") == 1


def test_an_engines_own_hashes_work_from_the_middle_of_a_chain(engine, connector):
    whole = kvc.Prefix.from_hashes(list("abcde"), 16)
    engine.save(connector, whole.head(2))
    engine.save(connector, kvc.Prefix.from_hashes(list("cde"), 16, first_block=2, parent="b"))
    assert engine.load(connector, whole).blocks == 5


def test_wait_for_returns_when_another_client_has_saved(engine, connector):
    engine.save(connector, chain(2))
    assert connector.wait_for(chain(6), 0.05) == 2
    with engine.connect() as prefill:
        saving = threading.Timer(0.05, engine.save, (prefill, chain(6)))
        saving.start()
        assert connector.wait_for(chain(6), 60) == 6
        saving.join()


def test_a_derived_connector_has_its_own_memory_and_ends_with_its_parent(engine, connector):
    other = Engine()
    with connector.with_cache(other.cache) as derived:
        other.save(derived, chain(3))
    assert engine.load(connector, chain(3)).blocks == 3
    assert connector.with_cache(other.cache, kvc.ModelIdentity("v2")).lookup(chain(3)) == 0
    connector.close()
    with pytest.raises(ValueError, match="closed"):
        derived.lookup(chain(3))


def test_clear_empties_only_its_own_namespace(engine):
    with engine.connect(namespace="a%") as one, engine.connect(namespace="ab") as other:
        for connector in (one, other):
            engine.save(connector, chain(4))
    with engine.connect(namespace="a%") as one, engine.connect(namespace="ab") as other:
        assert one.clear()
        assert (one.lookup(chain(4)), other.lookup(chain(4))) == (0, 4)


def test_a_forked_child_is_told_to_connect_again_and_then_works():
    code = """
        engine = Engine()
        with engine.connect() as connector:
            engine.save(connector, chain(4))
            if not os.fork():
                try:
                    connector.lookup(chain(4))
                except ValueError as error:
                    print(error)
                with engine.connect() as own:
                    print(engine.load(own, chain(4)).blocks, engine.save(own, chain(3, 1)).blocks)
                sys.exit()
            os.wait()
            print(engine.load(connector, chain(3, 1)).blocks)
    """
    assert run(code).splitlines()[-3:] == [
        "a connector does not survive a fork: call connect again in the child process",
        "4 3",
        "3",
    ]


def test_a_child_forked_in_the_middle_of_saves_can_use_the_store():
    code = """
        import itertools, signal, threading
        engine, forked = Engine(), threading.Event()
        with engine.connect(dram_size="4m", disk_size=0) as connector:
            def churn():
                for name in itertools.takewhile(lambda _: not forked.is_set(), itertools.count(100)):
                    connector.save(chain(30, name), engine.ids)
            (saving := threading.Thread(target=churn)).start()
            for name in range(15):
                if not os.fork():
                    signal.alarm(60)
                    with engine.connect(disk_size=0) as own:
                        saved = engine.save(own, chain(3, name))
                    os._exit(saved.blocks)
                print(os.waitstatus_to_exitcode(os.wait()[1]))
            forked.set()
            saving.join()
    """
    assert run(code).split() == ["3"] * 15


def test_connecting_and_closing_leaks_no_descriptor_or_thread():
    code = """
        import threading
        def usage():
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        engine, before = Engine(), usage()
        for name in range(5):
            with engine.connect(threads=2) as connector:
                engine.save(connector, chain(8, name))
                engine.load(connector, chain(8, name))
        print(eventually(lambda: usage() == before))
    """
    assert run(code).strip() == "True"


def test_importing_loads_no_torch_and_no_plugin():
    code = "print([name for name in sys.modules if name.startswith(('torch', 'numba', 'kvconnector_'))])"
    assert run(code).strip() == "[]"
