"""The list of scopes that the core keeps in a backend which cannot list its own."""

import hashlib
import secrets
import threading
import zlib

import pytest

import kvconnector as kvc
from kvconnector.backend import Scope, Status, checksum
from kvconnector.backend.own_blocks import CATALOG_BYTES
from kvconnector.diagnose.stores import open_stores
from kvconnector.dispatch import catalog, guarded_backend
from kvconnector.keyvalue import objects
from kvconnector.settings import Settings
from tests.keyvalue.test_backend import FirstWriteWins, Overwriting
from tests.plugins.attentionstore.fixtures import sdk
from tests.support import BLOCK, MODEL, Engine, chain, metric

__all__ = ["sdk"]

OBJECT_BYTES = CATALOG_BYTES + objects.TRAILER_BYTES


class Clearing(FirstWriteWins):
    def clear(self):
        self.values.clear()
        return True


@pytest.fixture
def backend(request, monkeypatch):
    chosen = type("Chosen", (getattr(request, "param", Clearing),), {"values": {}, "calls": []})
    for module in ("kvconnector.dispatch.guarded_backend", "kvconnector.backend.registry"):
        monkeypatch.setattr(f"{module}.backend_class", lambda name: chosen)
    monkeypatch.setenv("KVC_BACKEND", "dictionary")
    return chosen


either_store = pytest.mark.parametrize("backend", [Clearing, Overwriting], indirect=True)


def save(model=MODEL, **settings):
    with (engine := Engine()).connect(model, **settings) as connector:
        assert engine.save(connector, chain(2)).blocks == 2


def listed(**settings):
    with open_stores(Settings.load(**settings)) as (store,):
        return store.scopes()


def weights(**settings):
    return sorted(scope.model.weights for scope in listed(**settings))


def entries(backend):
    return [name for name, value in backend.values.items() if len(value) == OBJECT_BYTES]


def settle(connector):
    for writer in connector._session.catalogs.values():
        writer.settle()


@either_store
def test_each_saved_scope_is_listed_once_in_its_own_namespace(backend):
    large = kvc.ModelIdentity("large", config=secrets.token_hex(5000), name="a name \N{SNOWMAN}")
    for model, namespace in [(MODEL, "default"), (large, "default"), (MODEL, "default"), (MODEL, "b")]:
        save(model, namespace=namespace)
    assert {(scope.model, scope.model.name, scope.layout) for scope in listed()} == {
        (model, model.name, Engine().cache.layout) for model in (MODEL, large)
    }
    assert [weights(namespace=name) for name in "bc"] == [[MODEL.weights], []]


def test_calls_that_move_nothing_add_no_entry_and_a_hit_adds_one(backend):
    save()
    for name in entries(backend):  # which leaves what a release without the catalog stored
        del backend.values[name]
    with (engine := Engine()).connect() as connector:
        assert (connector.lookup(chain(2)), engine.load(connector, chain(2, 1)).blocks) == (2, 0)
        settle(connector)
        assert weights() == []
        assert engine.load(connector, chain(2)).blocks == 2
    assert weights() == [MODEL.weights]


def test_an_entry_is_touched_once_a_minute_and_comes_back_after_an_eviction_or_a_clear(backend, fast_forward):
    with (engine := Engine()).connect() as connector:
        engine.save(connector, chain(1))
        settle(connector)
        for name in entries(backend):
            del backend.values[name]
        for seconds, expected in [(0, []), (61, [MODEL.weights])]:
            fast_forward(connector, seconds)
            engine.save(connector, chain(1))
            settle(connector)
            assert weights() == expected
        assert connector.clear() and not backend.values
        engine.save(connector, chain(1))
    assert weights() == [MODEL.weights]


@either_store
@pytest.mark.parametrize("victim", [0, 1], ids=["description", "slot"])
def test_a_damaged_entry_is_left_out_until_an_engine_repairs_it(backend, victim):
    save()
    name = entries(backend)[victim]
    backend.values[name][5] ^= 1
    damaged = bytearray(backend.values[name])
    assert weights() == []
    backend.values[name] = damaged
    save()
    assert weights() == [MODEL.weights]


@pytest.mark.parametrize(("backend", "kept"), [(Clearing, True), (Overwriting, False)], indirect=["backend"])
def test_colliding_scopes_take_other_slots_until_none_is_left(backend, kept, monkeypatch):
    monkeypatch.setattr(catalog, "_SLOTS", 4)
    for name in "abcd":
        save(kvc.ModelIdentity(name))
    assert weights() == [*"abcd"]
    save(kvc.ModelIdentity("e"))
    assert (len(weights()), "e" in weights()) == (4, kept)


def test_a_slot_that_another_process_takes_first_is_left_to_it(backend, monkeypatch):
    monkeypatch.setattr(catalog, "_SLOTS", 2)
    save(kvc.ModelIdentity("rival"))
    rival, put = backend.values.pop(entries(backend)[1]), backend.put
    lost = []

    def put_after_the_rival(store, names, buffers, seconds):
        if len(buffers[0]) == OBJECT_BYTES and bytes(buffers[0][:2]) != b"x\x9c" and not lost:
            lost.append(names[0])
            value = memoryview(bytearray(rival))
            objects.seal(value, checksum(bytes.fromhex(names[0][-64:]), value[:CATALOG_BYTES]))
            backend.values[names[0]] = bytearray(value)
        return put(store, names, buffers, seconds)

    monkeypatch.setattr(backend, "put", put_after_the_rival)
    save()
    assert lost and weights() == ["rival", MODEL.weights]


@pytest.mark.parametrize("text", [b"not JSON", b"\xff", b"[" * 100_000, b" " * (64 << 20)], ids=len)
def test_an_intact_entry_that_describes_no_scope_is_left_out(backend, monkeypatch, text):
    compressed = zlib.compress(text)
    with monkeypatch.context() as patch:
        patch.setattr(catalog.zlib, "compress", lambda _: compressed)
        save(kvc.ModelIdentity("strange"))
    assert any(value.startswith(hashlib.sha256(compressed).digest()) for value in backend.values.values())
    save()
    assert weights() == [MODEL.weights]


@pytest.mark.parametrize("fault", ["raises", "hangs", "full"])
def test_a_store_that_fails_the_catalog_costs_the_engine_nothing(backend, monkeypatch, fault):
    released, reached, put = threading.Event(), threading.Event(), backend.put

    def failing(store, names, buffers, seconds):
        if len(buffers[0]) != OBJECT_BYTES:
            return put(store, names, buffers, seconds)
        reached.set()
        if fault == "raises":
            raise OSError("out of order")
        if fault == "hangs":
            released.wait()
        return [Status.FULL] * len(names)

    monkeypatch.setattr(backend, "put", failing)
    with (engine := Engine()).connect() as connector:
        try:
            for name in "abcde":  # more failures in a row than open the circuit breaker
                connector.switch_model(kvc.ModelIdentity(name))
                assert engine.save(connector, chain(2)).blocks == 2
                assert reached.wait(120) and engine.load(connector, chain(2)).blocks == 2
        finally:
            released.set()
        settle(connector)
        samples = [sample for family in connector.metrics.collect() for sample in family.samples]
        assert not [
            sample for sample in samples if sample.value and ("fault" in sample.name or "breaker" in sample.name)
        ]
        assert metric(connector, "bytes_total", operation="save") == 5 * 2 * engine.cache.layout.block_bytes
    assert weights() == []


def test_a_call_that_hangs_for_good_does_not_stop_later_entries(backend, monkeypatch, fast_forward):
    released, reached, get = threading.Event(), threading.Event(), backend.get

    def hang_once(store, names, buffers, seconds):
        if len(buffers[0]) == OBJECT_BYTES and not reached.is_set():
            reached.set()
            released.wait()
        return get(store, names, buffers, seconds)

    monkeypatch.setattr(backend, "get", hang_once)
    try:
        with (engine := Engine()).connect() as connector:
            engine.save(connector, chain(1))
            assert reached.wait(120)
            fast_forward(connector, 121)
            engine.save(connector, chain(1))
        assert weights() == [MODEL.weights]
    finally:
        released.set()


def test_a_store_that_fails_while_the_catalog_is_read_is_unavailable_and_not_empty(backend, monkeypatch):
    save()
    with open_stores(Settings.load()) as (store,):
        assert isinstance(store.backend, guarded_backend.GuardedBackend)
        monkeypatch.setattr(backend, "exists", lambda *_: 1 / 0)
        with pytest.raises(kvc.BackendUnavailable, match="list of identities could not be read"):
            store.scopes()


def test_an_entry_written_as_the_format_page_describes_is_read(backend):
    scope = Scope("default", kvc.ModelIdentity("w", secrets.token_hex(2000)), "v", Engine().cache.layout)
    compressed = zlib.compress(scope.description.encode(), 1)
    digest, count = hashlib.sha256(compressed).digest(), -(-len(compressed) // 1021)
    engine = Engine(count, 1, 1021, window=16384)
    with engine.connect(kvc.ModelIdentity("catalog")) as connector:
        connector._session.catalogs.clear()  # or it would list this model too
        for hashes, content in [
            ([f"{digest.hex()} {number}" for number in range(count)], compressed),
            (["slot 1023"], digest + len(compressed).to_bytes(4, "little")),
        ]:
            engine.memory.reshape(-1)[:] = list(content.ljust(count * 1021, b"\0"))
            assert connector.save(kvc.Prefix.from_hashes(hashes, 16), range(count)).blocks == len(hashes)
    assert count > 1 and listed() == {scope}


def test_the_local_backend_gets_no_catalog():
    save()
    assert weights() == [MODEL.weights]
    with Engine().connect() as connector:
        assert not connector._session.catalogs


def test_the_routing_index_hears_only_of_the_engines_tokens(sdk):
    save()
    assert weights() == [MODEL.weights]
    assert [call.tokens for call in sdk.calls if call.verb == "report"] == [list(range(2 * BLOCK))]
