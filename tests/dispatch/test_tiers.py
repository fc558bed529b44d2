"""KVC_BACKEND=a,b, with the embedded store as one tier and AttentionStore's fake SDK, which can fail, as the other."""

import threading
from contextlib import contextmanager

import pytest

import kvconnector as kvc
from kvconnector_attentionstore import AttentionStoreBackend
from tests.plugins.attentionstore.fixtures import flip_a_bit, sdk
from tests.support import BLOCK, Engine, chain, eventually, metric, raise_time_floors
from tests.testing.entry_points import register
from tests.without_catalog import without_catalog

__all__ = ["sdk", "without_catalog"]

NEAR, FAR = "local,attentionstore", "attentionstore,local"  # named for where `local` is
either_order = pytest.mark.parametrize("order", [NEAR, FAR])


@pytest.fixture
def engine(sdk, monkeypatch):
    monkeypatch.setenv("KVC_DISK_SIZE", "0")
    monkeypatch.setenv("KVC_TIMEOUT", "60")
    return Engine()


def put(engine, backend, prefix, start=0):
    with engine.connect(backend=backend) as connector:
        assert engine.save(connector, prefix, start).reason is None


def held(engine, backend, prefix):
    with engine.connect(backend=backend) as connector:
        return engine.load(connector, prefix).blocks


@contextmanager
def failing(sdk, how):
    released = threading.Event()

    def hook(call, proceed):
        if how == "hanging":
            released.wait()
        raise sdk.AttentionStoreSDKError("out of order")

    sdk.hooks.update(match=hook, read=hook, write=hook)
    try:
        yield
    finally:
        sdk.hooks.clear()
        released.set()


@either_order
def test_save_writes_through_to_every_tier(engine, order):
    with engine.connect(backend=order) as connector:
        saved = engine.save(connector, chain(5))
    assert (saved.blocks, saved.by_tier) == (5, {"dram": 5, "attentionstore": 5})
    assert [held(engine, backend, chain(5)) for backend in ("local", "attentionstore")] == [5, 5]


def test_hit_in_the_nearest_tier_leaves_the_farther_alone(engine, sdk):
    with engine.connect(backend=NEAR) as connector:
        engine.save(connector, chain(5))
        sdk.calls.clear()
        assert (connector.lookup(chain(5)), engine.load(connector, chain(5)).by_tier) == (5, {"dram": 5})
    assert not sdk.calls


@pytest.mark.parametrize(("order", "near", "far"), [(NEAR, "dram", "attentionstore"), (FAR, "attentionstore", "dram")])
def test_run_goes_on_in_the_farther_tier_and_fills_the_nearer(engine, order, near, far):
    nearer, farther = order.split(",")
    put(engine, nearer, chain(2))
    put(engine, farther, chain(6), start=2)
    with engine.connect(backend=order) as connector:
        assert connector.lookup(chain(8)) == 6
        loaded = engine.load(connector, chain(8))
        assert (loaded.by_tier, loaded.reason, loaded.head(3).by_tier) == ({near: 2, far: 4}, "miss", {near: 2, far: 1})
        assert metric(connector, "tokens_loaded_total", tier=far) == 4 * BLOCK
        assert engine.load(connector, chain(8)).by_tier == {near: 6}
    assert held(engine, farther, chain(6)) == 0


def test_block_past_the_run_is_not_used_to_fill_the_nearer_tier(engine, sdk):
    put(engine, "attentionstore", chain(6))
    write = sdk.calls[-2]
    flip_a_bit(write.instance.file(write.hash_ids[3]))
    with engine.connect(backend=NEAR) as connector:
        loaded = engine.load(connector, chain(6))
    assert (loaded.blocks, loaded.reason, held(engine, "local", chain(6))) == (3, "corrupt", 3)


def test_corrupt_block_in_the_nearer_tier_is_read_from_the_farther_and_repaired(engine, sdk):
    put(engine, FAR, chain(6))
    write = sdk.calls[-2]
    flip_a_bit(write.instance.file(write.hash_ids[3]))
    with engine.connect(backend=FAR) as connector:
        loaded = engine.load(connector, chain(6))
    assert (loaded.by_tier, loaded.reason) == ({"attentionstore": 5, "dram": 1}, None)
    assert held(engine, "attentionstore", chain(6)) == 6


def test_window_is_put_together_from_both_tiers(engine):
    engine = Engine(window=2 * BLOCK)
    for backend, place in (("local", 5), ("attentionstore", 4)):
        table = [block if at == place else None for at, block in enumerate(engine.compute(chain(6)))]
        with engine.connect(backend=backend) as connector:
            connector.save(chain(6), table)
    for backend in (NEAR, "local"):
        engine.memory[:] = 0xEE
        with engine.connect(backend=backend) as connector:
            assert (connector.lookup(chain(8)), connector.load(chain(8), engine.ids).blocks) == (6, 6)
        assert engine.holds(chain(6), [4, 5])


@either_order
def test_full_tier_does_not_shorten_a_save(engine, sdk, order):
    with engine.connect(backend=order) as connector:
        sdk.hooks["write"] = lambda call, proceed: 2
        saved = engine.save(connector, chain(5))
    assert (saved.blocks, saved.by_tier, saved.reason) == (5, {"dram": 5, "attentionstore": 2}, None)


@either_order
def test_tier_that_is_down_at_connect_gets_a_warning_and_joins_later(engine, sdk, caplog, order):
    (sdk.folder() / "down").touch()
    with engine.connect(backend=order) as connector:
        (warning,) = caplog.messages
        assert "attentionstore" in warning and "connection refused" in warning
        assert engine.save(connector, chain(4)).by_tier == engine.load(connector, chain(4)).by_tier == {"dram": 4}
        (sdk.folder() / "down").unlink()
        eventually(lambda: engine.save(connector, chain(4)).by_tier == {"dram": 4, "attentionstore": 4})


def test_connect_fails_when_every_tier_is_down_and_names_each(engine, sdk, monkeypatch, tmp_path):
    register(tmp_path, {"second": "kvconnector_attentionstore:AttentionStoreBackend"})
    monkeypatch.syspath_prepend(tmp_path)
    (sdk.folder() / "down").touch()
    with pytest.raises(kvc.BackendUnavailable, match=r"the attentionstore backend .*; the second backend "):
        engine.connect(backend="attentionstore,second")


def test_wrong_setting_in_one_tier_is_an_error_and_not_an_outage(engine, monkeypatch):
    monkeypatch.setenv("AS_DRIVER", "fast")
    with pytest.raises(kvc.ConfigError, match="AS_DRIVER"):
        engine.connect(backend=NEAR)


@either_order
@pytest.mark.parametrize("how", ["raising", "hanging"])
def test_other_tier_serves_while_one_fails_and_hits_resume_after(engine, sdk, monkeypatch, order, how):
    raise_time_floors(monkeypatch.setattr)
    put(engine, "attentionstore", chain(4, 1))
    put(engine, "local", chain(4))
    with engine.connect(backend=order, timeout=0.5) as connector:
        with failing(sdk, how):
            eventually(
                lambda: (
                    connector.lookup(chain(5, 1)) == 0 and metric(connector, "breaker_open", backend="attentionstore")
                )
            )
            # So short a timeout may also catch the sound tier on a busy machine.
            eventually(lambda: engine.load(connector, chain(4)).by_tier == {"dram": 4})
            eventually(lambda: engine.save(connector, chain(4, 2)).by_tier == {"dram": 4})
            assert engine.load(connector, chain(4, 1)).reason in ("unavailable", "timeout")
        eventually(lambda: engine.load(connector, chain(4, 1)).blocks == 4)


@either_order
def test_first_call_that_meets_a_raising_tier_is_served_by_the_other(engine, sdk, order):
    put(engine, "local", chain(4))
    with engine.connect(backend=order) as connector, failing(sdk, "raising"):
        assert engine.save(connector, chain(4, 1)).by_tier == {"dram": 4}
        assert (connector.lookup(chain(5)), engine.load(connector, chain(4)).by_tier) == (4, {"dram": 4})


@either_order
def test_first_call_that_meets_a_hanging_tier_is_served_by_the_other(engine, sdk, monkeypatch, fast_forward, order):
    def note(verb):
        real = getattr(AttentionStoreBackend, verb)
        monkeypatch.setattr(AttentionStoreBackend, verb, lambda *both: met.add(verb) or real(*both))

    put(engine, "local", chain(4))
    other, met = Engine(), set()
    with engine.connect(backend=order) as connector, failing(sdk, "hanging"):
        for verb in ("lookup", "load", "save"):
            note(verb)
        lookup = connector.lookup_async(chain(5), timeout=1000)
        load = connector.load_async(chain(4), engine.ids, timeout=1000)
        save = connector.with_cache(other.cache).save_async(chain(4, 1), other.compute(chain(4, 1)), timeout=1000)
        eventually(lambda: met >= {"lookup", "save"} and ("load" in met or load.done()))
        fast_forward(connector, 1000 if order == NEAR else 500)  # a tier with another behind it gets half
        assert (lookup.result(), load.result().by_tier, save.result().by_tier) == (4, {"dram": 4}, {"dram": 4})


def test_nearer_tier_whose_saves_hang_does_not_cost_a_load_its_result(engine, sdk, fast_forward):
    put(engine, "local", chain(4))
    released = threading.Event()
    with engine.connect(backend=FAR) as connector:
        sdk.hooks["write"] = lambda call, proceed: fast_forward(connector, 1000) or (released.wait() and proceed())
        loaded = connector.load(chain(4), engine.ids, timeout=1000)
        released.set()
    assert (loaded.by_tier, loaded.reason) == ({"dram": 4}, None) and engine.holds(chain(4), range(4))
