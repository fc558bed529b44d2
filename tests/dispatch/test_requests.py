"""What a backend learns from a `Request`, and the helpers that `kvconnector.backend` offers it."""

import time

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.backend import Scope, checksum
from kvconnector.local.backend import LocalBackend
from tests.dispatch.test_adoption import SAMPLED, hit, model, save
from tests.dispatch.test_catalog import backend, entries, weights
from tests.support import BLOCK, MODEL, Engine, chain, eventually

__all__ = ["backend"]


@pytest.fixture
def requests(monkeypatch):
    """The engine's requests that reach the `local` backend, in order."""
    seen = []
    for verb, method in [(verb, getattr(LocalBackend, verb)) for verb in ("lookup", "load", "save", "prefetch")]:

        def watch(store, request, real=method):
            if not request.transient:
                seen.append(request)
            real(store, request)

        monkeypatch.setattr(LocalBackend, verb, watch)
    return seen


def test_calls_for_one_prompt_share_its_key_and_length_and_each_has_its_own_start(requests):
    prompt = 3 * BLOCK + 5
    with (engine := Engine()).connect() as connector:
        connector.lookup(chain(3, prompt_length=prompt))
        engine.save(connector, chain(6, prompt_length=prompt), start=4)
        engine.load(connector, chain(6, prompt_length=prompt).head(2), start=1)
        connector.lookup(chain(3, name=1))
        engine.save(connector, chain(1, prompt_length=5))
    assert [(each.start, each.prompt_blocks, each.hint) for each in requests] == [
        (start, blocks, None) for start, blocks in [(0, 3), (4, 3), (1, 3), (0, 3), (0, 0)]
    ]
    *same, other, short = (each.prompt_key for each in requests)
    assert len(set(same)) == 1 and None not in same and other not in (None, same[0]) and short is None


def test_requests_of_one_prefetch_share_a_hint_that_leaves_out_window_groups(requests):
    layouts = [Engine(**options).cache.layout for options in ({"shard": "a"}, {"shard": "b"}, {"window": BLOCK})]
    with kvc.connect(MODEL, layouts) as connector:
        began = time.monotonic()
        connector.prefetch(chain(2))
        eventually(lambda: len(requests) == 3)
    (hint,) = {each.hint for each in requests}
    assert (hint.token_bytes, hint.first_scope) == (2 * layouts[0].block_bytes / BLOCK, requests[0].scope)
    assert began <= hint.created <= time.monotonic()


def test_checksum_and_description_let_a_backend_check_what_it_stored(monkeypatch):
    seen, block = [], np.zeros(Engine().cache.layout.block_bytes, dtype=np.uint8)

    def gather(store, request):
        seen.extend([request.keys[0], *request.gather([0], [block.ctypes.data]), request.description, request.scope])

    with (engine := Engine()).connect(kvc.ModelIdentity("w", "c", "a name"), weights_version="7") as connector:
        monkeypatch.setattr(LocalBackend, "save", gather)
        engine.save(connector, chain(1))
    key, given, description, digest = seen
    assert checksum(key, block.tobytes()) == given != checksum(bytes(32), block.tobytes())
    scope = Scope.from_description(description)
    assert (scope.digest, scope.model.name, scope.layout) == (digest, "a name", engine.cache.layout)
    assert list(scope.stored_keys(chain(1).keys)) == [key]


@pytest.mark.parametrize("text", ["", "[]", "{}", "null", "[" * 100_000], ids=len)
def test_other_text_is_no_description(text):
    with pytest.raises(ValueError, match="not the description of a scope"):
        Scope.from_description(text)


def test_a_backend_that_records_claims_decides_who_adopts_and_gets_no_claim_blocks(backend, monkeypatch):
    recorded = {}

    def record_claims(store, claims, scopes, seconds):
        assert seconds > 0 and [scope.layout for scope in scopes] == [Engine().cache.layout]
        return all(recorded.setdefault(name, value) == value for name, value in claims.items())

    monkeypatch.setattr(backend, "record_claims", record_claims)
    save(SAMPLED())
    assert [hit(model(edit)) for edit in (1, 2, 1)] == [8, 0, 8]
    assert len(recorded) == 1 and 64 + 16 not in map(len, backend.values.values())


def test_loading_adopted_blocks_lists_the_scope_that_they_are_stored_under(backend):
    save(SAMPLED())
    for name in entries(backend):
        del backend.values[name]
    assert hit(model(1)) == 8
    assert weights() == [SAMPLED().weights]
