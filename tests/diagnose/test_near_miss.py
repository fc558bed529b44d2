import json
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvconnector as kvc
from kvconnector.diagnose import differences, near_miss
from kvconnector.keys.scope import Scope
from kvconnector.local.inventory import TierInventory
from tests.support import Engine, chain

LLAMA = kvc.ModelIdentity("weights", json.dumps({"config.json": {"rope_theta": 10000}}), "llama")


@pytest.fixture
def hint(caplog, monkeypatch):
    """Gives what `connect` warns of, once a block of LLAMA in float16 is stored."""
    monkeypatch.setattr(near_miss, "_LONGEST_WAIT", 60)
    near_miss._warn_once.cache_clear()
    stored = Engine(dtype="float16", shard="heads 1/2")
    with stored.connect(LLAMA) as connector:
        stored.save(connector, chain(1))

    def connect(model=LLAMA, layout=None, **chosen):
        caplog.clear()
        Engine(**{"dtype": "float16", "shard": "heads 1/2"} | (layout or {})).connect(model, **chosen).close()
        return caplog.text

    return connect


def test_connect_names_what_keeps_it_from_the_stored_blocks(hint):
    assert "same weights, but float16 there and bfloat16 here" in hint(layout={"dtype": "bfloat16"})
    assert hint(layout={"dtype": "bfloat16"}) == ""
    assert "but block size 16 there and 32 here (" in hint(layout={"block_size": 32, "piece_bytes": 8192})
    assert "but shard 'heads 1/2' there and 'heads 1/1' here (" in hint(layout={"shard": "heads 1/1", "piece_bytes": 8})
    assert "KVC_WEIGHTS_VERSION unset there and '\\x1b[2J' here" in hint(weights_version="\x1b[2J")
    assert "but rope_theta 10000 there and 5 here" in hint(replace(LLAMA, config=LLAMA.config.replace("10000", "5")))
    assert "rope_theta 10000 there and unset here (see" in hint(replace(LLAMA, config=""))
    assert "'llama': other weights" in hint(replace(LLAMA, weights="fine-tuned"))


def test_connect_is_silent_about_its_own_blocks_its_other_ranks_and_other_models(hint):
    assert hint() == ""
    assert hint(layout={"shard": "heads 2/2"}) == ""
    assert hint(layout={"pieces": 1, "piece_bytes": 1}) == ""
    assert hint(kvc.ModelIdentity("other weights", LLAMA.config, "qwen")) == ""
    own = Engine(dtype="bfloat16", shard="heads 1/2")
    with own.connect(LLAMA) as connector:
        own.save(connector, chain(1))
    assert hint(layout={"dtype": "bfloat16"}) == ""


def test_connect_says_nothing_of_another_tenants_blocks(hint):
    assert hint(namespace="tenant") == ""
    assert hint(layout={"dtype": "bfloat16"}, namespace="tenant") == ""


@pytest.mark.parametrize("backend", ["attentionstore", "local,attentionstore", "attentionstore,local"])
def test_the_records_of_an_embedded_attentionstore_are_no_near_miss(hint, monkeypatch, backend):
    monkeypatch.setenv("AS_DRIVER", "embedded")
    for namespace in ("fresh", "fresh", "second"):
        assert hint(backend=backend, namespace=namespace) == ""


def test_a_search_that_hangs_and_then_fails_does_not_hold_up_connect(monkeypatch):
    connected = threading.Event()

    def hang(*_):
        connected.wait()
        raise RuntimeError("broken")

    monkeypatch.setattr(TierInventory, "holds", hang)
    with (engine := Engine()).connect() as connector:
        connected.set()
        assert engine.save(connector, chain(2)).blocks == 2


CONFIGS = st.sampled_from(["", "{", "{}", '{"a":null}', '{"a":1}', '{"a":true}', '["{\\"a\\":NaN}"]', "\x1b[0m"])
LAYOUTS = st.builds(
    lambda **options: Engine(blocks=1, **options).cache.layout,
    pieces=st.integers(1, 2),
    piece_bytes=st.integers(1, 2),
    dtype=st.sampled_from(["a", "\x1b"]),
    variant=st.sampled_from(["", "a", "a b", "b a", "0" * 32]),
    window=st.sampled_from([None, 1]),
)
SCOPES = st.builds(Scope, st.just("n"), st.builds(kvc.ModelIdentity, st.just("w"), CONFIGS), st.none(), LAYOUTS)


@settings(max_examples=60)
@given(SCOPES, SCOPES)
def test_scopes_with_different_keys_always_have_a_printable_difference(there, here):
    for other in (here, replace(there, model=here.model), replace(there, layout=here.layout)):
        found = differences.between(there, other)
        assert bool(found) == (there.digest != other.digest)
        assert (said := differences.sentence(found)).isprintable()
        assert not said.endswith("but ")
