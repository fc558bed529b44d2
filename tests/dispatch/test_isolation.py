"""One part that hangs or fails leaves the others working: a backend's slow part, a save, a thread, or `close`."""

import itertools
import threading
import time
from collections import defaultdict

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.backend import Backend, Status
from kvconnector.dispatch import guarded_backend, runner
from tests.support import BLOCK, MODEL, Engine, chain, eventually, metric
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]


class Store(Backend):
    """Keeps blocks in this process. Those in `slow` can only be found and read in the part named "disk"."""

    can_remove = True

    def __init__(self, settings):
        super().__init__(settings)
        self.blocks, self.slow, self.asked, self.entered = {}, set(), [], []
        self.hooks = defaultdict(lambda: lambda: None)

    def lookup(self, request):
        self.asked.append(request.wanted)
        self._read(request, lambda place: None)

    def load(self, request):
        def copy(place):
            block, checksum = self.blocks[request.keys[place]]
            request.scatter([place], [block.ctypes.data], [checksum])

        self._read(request, copy)

    def save(self, request):
        self._enter("save")
        for place in request.wanted:
            block = np.empty(request.layout.block_bytes, np.uint8)
            self.blocks[request.keys[place]] = block, *request.gather([place], [block.ctypes.data])
            request.report([place], Status.OK)

    def remove(self, request):
        self.blocks.clear()

    def drain(self, seconds):
        return self._enter("drain")

    def close(self):
        self._enter("close")

    def _read(self, request, copy):
        def read(tier, places):
            self._enter(tier)
            for place in places:
                if request.keys[place] in self.blocks:
                    copy(place)
                    request.report([place], Status.OK, tier)

        fast = [place for place in request.wanted if request.keys[place] in self.blocks.keys() - self.slow]
        read("dram", fast)
        if rest := [place for place in request.wanted if place not in fast]:
            request.continue_in("disk", lambda: read("disk", rest))

    def _enter(self, name):
        self.entered.append((name, threading.get_ident()))
        return self.hooks[name]()

    def count(self, name):
        return [entered for entered, _ in self.entered].count(name)


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    monkeypatch.setattr(guarded_backend, "backend_class", lambda name: Store)


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda: released.wait(120) and None
    released.set()


def stores(connector):
    return [tier._backend for tier in connector._session._tiers]


def put(connector, engine, prefix, fast):
    """Store `prefix` for `engine`, with only its first `fast` blocks outside the slow part."""
    store = stores(connector)[-1]
    before = set(store.blocks)
    engine.save(connector.with_cache(engine.cache), prefix)
    store.slow.update([key for key in store.blocks if key not in before][fast:])
    store.entered.clear()


def raising(error):
    def hook():
        raise error

    return hook


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def connector(engine):
    with engine.connect() as connector:
        put(connector, engine, chain(4), fast=4)
        put(connector, engine, chain(4, 1), fast=1)
        yield connector


def test_a_healthy_slow_part_is_served_without_changing_threads(engine, connector):
    (store,) = stores(connector)
    assert engine.load(connector, chain(4, 1)).by_tier == {"dram": 1, "disk": 3}
    (_, first), (_, second) = store.entered
    assert first == second


@pytest.mark.parametrize("verb", ["lookup", "load"])
def test_a_stalled_part_costs_only_its_own_blocks(engine, connector, hang, fast_forward, monkeypatch, verb):
    def start(prefix):
        if verb == "load":
            return connector.load_async(prefix, engine.ids[-4:], timeout=1000)
        return connector.locate_async(prefix, timeout=1000)

    (store,) = stores(connector)
    store.hooks["disk"] = hang
    stalled = [start(chain(4, 1)) for _ in range(40)]  # more than there are threads, with all replacements
    eventually(lambda: (store.count("dram"), store.count("disk")) == (40, 4))
    assert start(chain(4)).result(60).by_tier == {"dram": 4}
    assert not any(future.done() for future in stalled)

    monkeypatch.setattr(connector._session._tiers[0]._breakers["disk"], "_clock", lambda: 0)  # no trial falls due
    fast_forward(connector, 1000)
    assert all(future.result(60) == kvc.Transfer(1, BLOCK, {"dram": 1}, "timeout") for future in stalled)
    assert metric(connector, "backend_faults_total", backend="local", kind="timeout") == 4
    assert [metric(connector, "breaker_open", backend=name) for name in ("local", "local/disk")] == [0, 1]
    assert start(chain(4, 1)).result(60) == kvc.Transfer(1, BLOCK, {"dram": 1}, "unavailable")
    assert (start(chain(4)).result(60).blocks, store.count("disk")) == (4, 4)


def test_calls_that_queue_for_a_slow_part_are_all_served(connector):
    (store,), released = stores(connector), threading.Event()
    store.hooks["disk"] = lambda: released.wait(120)
    lookups = [connector.lookup_async(chain(4, 1), timeout=120) for _ in range(40)]
    eventually(lambda: store.count("dram") == 40)
    released.set()
    assert [lookup.result() for lookup in lookups] == [4] * 40


def test_a_part_that_raises_is_left_alone_and_then_tried_again(engine, connector):
    (store,) = stores(connector)
    store.hooks["disk"] = raising(OSError("bad sector"))
    assert all(engine.load(connector, chain(4, 1)).by_tier == {"dram": 1} for _ in range(20))
    assert 3 <= store.count("disk") == metric(connector, "backend_faults_total", backend="local", kind="unavailable")
    assert store.count("disk") < store.count("dram") == 20
    store.hooks.clear()
    eventually(lambda: engine.load(connector, chain(4, 1)).blocks == 4)


@pytest.fixture
def shards():
    return [Engine(shard=str(number)) for number in range(4)]


def test_a_part_that_stalls_for_one_shard_leaves_what_all_have_elsewhere(shards, hang, fast_forward):
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards]) as scheduler:
        for shard in shards:
            put(scheduler, shard, chain(6), fast=2)
        stores(scheduler)[0].hooks["disk"] = lambda: fast_forward(scheduler, 1000) or hang()
        assert scheduler.lookup_async(chain(6), timeout=1000).result(60) == 2


def test_a_lookup_asks_later_shards_only_up_to_the_first_gap(shards):
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards]) as scheduler:
        (store,) = stores(scheduler)
        assert (scheduler.lookup(chain(6)), store.asked) == (0, [range(6)])
        for shard, blocks in zip(shards, (6, 3, 5, 2), strict=True):
            put(scheduler, shard, chain(blocks), fast=blocks)
        store.asked.clear()
        assert (scheduler.lookup(chain(6)), store.asked) == (2, [range(6), range(6), range(3), range(3)])


def test_a_lookup_finds_the_shortest_shard_wherever_the_blocks_are(shards):
    shapes = [(0, 0), (3, 0), (3, 2), (5, 1), (5, 5)]  # the blocks stored, and how many of them are fast
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards[:3]]) as scheduler:
        for name, chosen in enumerate(itertools.product(shapes, repeat=3)):
            for shard, (blocks, fast) in zip(shards, chosen, strict=False):
                put(scheduler, shard, chain(blocks, name), fast)
            assert scheduler.lookup(chain(5, name)) == min(chosen)[0], chosen


def test_a_gap_in_the_faster_tier_does_not_hide_other_shards_blocks_there(shards):
    with kvc.connect(MODEL, [shard.cache.layout for shard in shards[:2]], backend="near,far") as scheduler:
        for shard, lacking in zip(shards, stores(scheduler), strict=False):
            before = dict(lacking.blocks)
            put(scheduler, shard, chain(4), fast=4)
            lacking.blocks = before
        assert scheduler.lookup(chain(4)) == 4


def test_a_load_fills_the_faster_tier_while_its_save_threads_hang(engine, hang, fast_forward):
    with engine.connect(backend="near,far") as connector:
        near, _ = stores(connector)
        put(connector, engine, chain(4), fast=4)
        near.blocks.clear()
        near.entered.clear()
        near.hooks["save"] = hang
        saves = [connector.save_async(chain(1, name), engine.ids[-1:], timeout=1000) for name in range(1, 6)]
        eventually(lambda: near.count("save") == 2)
        near.hooks.clear()
        assert (engine.load(connector, chain(4)).blocks, len(near.blocks)) == (4, 4)
        assert not any(save.done() for save in saves)
        fast_forward(connector, 1000)


def test_a_fill_that_hangs_is_given_up_long_before_the_loads_deadline(engine, fast_forward):
    with engine.connect(backend="near,far") as connector:
        (near, _), released = stores(connector), threading.Event()
        put(connector, engine, chain(4), fast=4)
        near.blocks.clear()
        near.hooks["save"] = lambda: fast_forward(connector, 100) or released.wait(120)
        assert connector.load_async(chain(4), engine.ids, timeout=1000).result(60).reason is None
        released.set()
        eventually(lambda: not any(pool._running for pool in connector._session._pools.values()))
        assert not near.blocks  # the late fill could not read the engine's memory


@pytest.mark.parametrize("error", [SystemExit(1), KeyboardInterrupt(), GeneratorExit()], ids=repr)
def test_any_exception_fails_only_its_call(engine, connector, error):
    (store,) = stores(connector)
    for _ in range(5):  # more often than there are threads
        store.hooks.update(disk=raising(error), save=raising(error))
        assert engine.save(connector, chain(1, 2)).reason == engine.load(connector, chain(4, 1)).reason == "unavailable"
        store.hooks.clear()
        assert (engine.save(connector, chain(1, 2)).blocks, engine.load(connector, chain(4, 1)).blocks) == (1, 4)
    store.hooks.update(drain=raising(error), close=raising(error))
    connector.close()
    assert metric(connector, "backend_faults_total", backend="local", kind="unavailable") == 12


def test_a_backend_that_exits_in_its_warm_up_is_unavailable(engine, monkeypatch):
    monkeypatch.setattr(Store, "save", lambda *_: raising(SystemExit(1))())
    with pytest.raises(kvc.BackendUnavailable, match="SystemExit"):
        engine.connect()


@pytest.mark.parametrize("drain", ["hangs", "never ends"])
def test_close_returns_while_calls_and_backends_hang(engine, hang, monkeypatch, drain):
    monkeypatch.setattr(runner, "_LEAST_TO_CLOSE", 0)
    connector = engine.connect(backend="near,far", timeout=0.4)
    for store in stores(connector):
        store.hooks.update(dram=hang, close=hang, drain=hang if drain == "hangs" else lambda: not time.sleep(0.01))
    loading = connector.load_async(chain(4), engine.ids, timeout=1000)
    (closing := threading.Thread(target=connector.close)).start()
    closing.join(60)
    assert not closing.is_alive()
    assert loading.result(0).reason == "timeout"


def test_close_keeps_to_its_own_timeout_and_a_bad_one_closes_nothing(engine, hang):
    connector = engine.connect(backend="near,far", timeout=1000)
    with pytest.raises(ValueError, match="timeout must be more than 0"):
        connector.close(timeout=0)
    for store in stores(connector):
        store.hooks.update(dram=hang, close=hang, drain=hang)
    loading = connector.load_async(chain(4), engine.ids)
    (closing := threading.Thread(target=connector.close, kwargs={"timeout": 0.4})).start()
    closing.join(60)
    assert not closing.is_alive()
    assert loading.result(0).reason == "timeout"


def test_close_lets_a_call_in_flight_finish_and_drains_until_nothing_is_left(engine, connector):
    (store,), left = stores(connector), [False, True, True]
    store.hooks.update(save=lambda: eventually(lambda: connector._session._closed), drain=left.pop)
    saving = connector.save_async(chain(4, 2), engine.ids)
    connector.close()
    assert (saving.result(0).blocks, left, store.entered[-1][0]) == (4, [], "close")
