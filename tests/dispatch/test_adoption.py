"""Blocks that are stored under a sampled digest go to the first full digest that their tier sees, and to no other."""

import functools
import json
import shutil

import pytest
import torch

import kvconnector as kvc
from kvconnector.dispatch import adoption
from kvconnector.keyvalue import KeyValueBackend
from kvconnector.local.backend import LocalBackend
from tests.format.cases import key_value_store
from tests.support import MODEL, Engine, chain, metric
from tests.without_catalog import without_catalog

__all__ = ["without_catalog"]

PREFIX = chain(8)


def model(edit, **settings):
    """Models that differ only between the samples."""
    weight = torch.zeros(9000)
    weight[1000] = edit
    return kvc.ModelIdentity.from_tensors({"w": weight}, **settings)


SAMPLED = functools.partial(model, 0, fingerprint="sampled")


@pytest.fixture(params=["local", "key-value", "attentionstore"])
def backend(request, monkeypatch):
    if request.param == "key-value":
        monkeypatch.setenv("KVC_BACKEND", "dictionary")
        with key_value_store({}):
            yield
    else:
        monkeypatch.setenv("KVC_BACKEND", request.param)
        monkeypatch.setenv("AS_DRIVER", "embedded")
        yield


def save(identity, prefix=PREFIX, start=0, **settings):
    engine = Engine()
    with engine.connect(identity, **settings) as connector:
        return engine.save(connector, prefix, start).blocks


def hit(identity, prefix=PREFIX, engine=None, **settings):
    engine = engine or Engine()
    with engine.connect(identity, **settings) as connector:
        found = connector.lookup(prefix)
        assert engine.load(connector, prefix).blocks == found
        return found


def test_the_first_full_digest_adopts_the_blocks_and_every_other_misses(backend):
    save(SAMPLED())
    assert [hit(model(edit)) for edit in (1, 2, 1, 3)] == [8, 0, 8, 0]
    assert hit(SAMPLED()) == 8 and hit(model(1, fingerprint="full")) == 0


def test_new_blocks_go_under_the_full_digest_alone(backend):
    save(model(1))
    assert [hit(SAMPLED()), hit(model(2)), hit(model(1))] == [0, 0, 8]


def test_a_chain_goes_on_from_its_adopted_head():
    save(SAMPLED(), PREFIX.head(3))
    assert save(model(1), start=3) == 5
    assert [hit(model(1)), hit(SAMPLED()), hit(model(2))] == [8, 3, 0]


def test_connecting_is_enough_to_claim(backend):
    save(SAMPLED())
    Engine().connect(model(1)).close()
    assert [hit(model(2)), hit(model(1))] == [0, 8]


def test_the_claim_is_made_before_there_is_anything_to_adopt(backend):
    Engine().connect(model(1)).close()
    save(SAMPLED())
    assert [hit(model(2)), hit(model(1))] == [0, 8]


def test_a_connector_that_only_looks_up_does_not_seem_to_move_an_engines_blocks(monkeypatch):
    """Mooncake would then give the pool a segment of the scheduler's memory."""
    seen, load = [], KeyValueBackend.load
    monkeypatch.setattr(
        KeyValueBackend, "load", lambda store, asked: seen.append(asked.transient) or load(store, asked)
    )
    with key_value_store({}):
        save(SAMPLED(), backend="dictionary")
        with kvc.connect(model(1), Engine().cache.layout, backend="dictionary") as connector:
            assert connector.lookup(PREFIX) == 8
    assert len(seen) > 2 and all(seen)


def test_a_pair_is_found_wherever_a_plugin_embeds_it():
    def with_draft(target, draft):
        return kvc.ModelIdentity(json.dumps([target.weights, "x"]), json.dumps({"draft": json.dumps([draft.weights])}))

    draft = functools.partial(model, weights_version="draft")
    save(with_draft(SAMPLED(), draft(0, fingerprint="sampled")))
    assert [hit(with_draft(model(a), draft(b))) for a, b in ((1, 1), (1, 2), (2, 1), (1, 1))] == [8, 0, 0, 8]


def by_hashes(adapter):
    return kvc.Prefix.from_hashes([bytes([number + 1]) for number in range(8)], 16, adapter=adapter)


@pytest.mark.parametrize("prefix", [lambda adapter: chain(8, adapter=adapter), by_hashes], ids=["tokens", "hashes"])
def test_an_adapter_adopts_its_blocks_as_a_model_does(prefix):
    engine = Engine()
    with engine.connect() as connector:
        engine.save(connector, stored := prefix(SAMPLED().weights))
        assert [connector.lookup(prefix(model(edit).weights)) for edit in (1, 2, 1)] == [8, 0, 8]
        engine.memory[:] = 0
        assert connector.load(prefix(model(1).weights).head(5), engine.ids).blocks == 5
        assert engine.holds(stored, range(5))


def test_a_window_group_is_adopted():
    engine = Engine(window=32)
    with engine.connect(SAMPLED()) as connector:
        engine.save(connector, PREFIX)
    engine.memory[:] = 0
    with engine.connect(model(1)) as connector:
        assert connector.load(PREFIX, engine.ids).blocks == 8 and engine.holds(PREFIX, [6, 7])


def test_each_namespace_has_its_own_claims(backend):
    for namespace in "ab":
        save(SAMPLED(), namespace=namespace)
    assert [hit(model(1), namespace="a"), hit(model(2), namespace="b"), hit(model(2), namespace="a")] == [8, 8, 0]


def test_the_claim_outlasts_a_reboot(store):
    save(SAMPLED())
    assert hit(model(1)) == 8
    shutil.rmtree(store["dram"] / "dram")
    assert [hit(model(2)), hit(model(1))] == [0, 8]


def test_a_miss_costs_no_second_lookup_in_a_store_without_older_blocks(monkeypatch):
    asked, lookup = [], LocalBackend.lookup
    monkeypatch.setattr(LocalBackend, "lookup", lambda *arguments: asked.append(1) or lookup(*arguments))
    save(MODEL)
    assert hit(model(1)) == 0 and len(asked) == 1


def test_blocks_that_an_older_engine_stores_later_are_adopted_without_a_restart(monkeypatch):
    monkeypatch.setattr(adoption, "_TRUSTED_SECONDS", 0)
    with Engine().connect(model(1)) as connector:
        assert connector.lookup(PREFIX) == 0
        save(SAMPLED())
        assert connector.lookup(PREFIX) == 8


def test_a_claim_that_cannot_be_kept_adopts_nothing_and_breaks_nothing(monkeypatch):
    def refuse(*_):
        raise OSError("injected")

    save(SAMPLED())
    monkeypatch.setattr("os.link", refuse)
    engine = Engine()
    with engine.connect(model(1)) as connector:
        assert connector.lookup(PREFIX) == 0
        assert engine.save(connector, PREFIX).blocks == engine.load(connector, PREFIX).blocks == 8
        assert metric(connector, "breaker_open", backend="local") == 0
