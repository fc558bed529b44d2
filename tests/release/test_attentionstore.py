"""What a release stored through the AttentionStore SDK, all in one namespace, still loads."""

import pytest

from kvconnector_attentionstore.old_namespace import TwoNamespaces
from tests.plugins.attentionstore.fixtures import FAKE_SDK, flip_a_bit, sdk
from tests.release import blocks
from tests.release.test_stores import check_every_block, model, write
from tests.support import BLOCK, Engine, chain

__all__ = ["model", "sdk"]


@pytest.fixture(autouse=True)
def service_that_served_the_release(sdk, monkeypatch):
    monkeypatch.setenv("FAKE_AS_LENIENT", "1")


def test_its_blocks_load_and_new_ones_go_to_the_namespace_of_their_geometry(release, model, sdk, monkeypatch):
    write(release, model, FAKE_SDK)
    check_every_block(model, "attentionstore")
    assert "default_ns" in {call.instance.namespace for call in sdk.calls if call.verb == "read"}
    assert "default_ns" not in {call.instance.namespace for call in sdk.calls if call.verb == "write"}

    for file in sdk.folder().iterdir():
        if file.stat().st_size > 1 << 20:
            file.unlink()  # the warm-up block is evicted
    with blocks.connect(model) as connector:
        assert connector.lookup(blocks.PROMPTS["plain"]) == 0
    monkeypatch.setenv("AS_SDK_READ_OLD_NAMESPACE", "on")
    check_every_block(model, "attentionstore")


@pytest.mark.parametrize(("salt", "window"), [(None, None), ("s", None), (None, 64 * BLOCK)])
def test_a_prompt_may_change_namespace_at_any_block(sdk, monkeypatch, salt, window):
    monkeypatch.setenv("AS_SDK_READ_OLD_NAMESPACE", "on")
    engine, prefix = Engine(window=window), chain(9, salt=salt)
    with engine.connect(timeout=60) as connector:
        for end, is_old in ((2, True), (3, False), (6, True), (8, False)):
            with monkeypatch.context() as patch:
                if is_old:
                    patch.setattr(TwoNamespaces, "write", lambda both, *given: both._old.write(*given))
                assert engine.save(connector, prefix.head(end)).blocks == end
        assert (connector.lookup(prefix), engine.load(connector, prefix.head(8)).blocks) == (8, 8)

        old = [call for call in sdk.calls if call.verb == "write" and call.instance.namespace == "default_ns"]
        files = [call.instance.file(name) for call in old for name in call.hash_ids]
        first, *_, last = (file for file in files if file.stat().st_size > engine.cache.layout.block_bytes)
        flip_a_bit(last)
        assert engine.load(connector, prefix.head(8)).reason == "corrupt"
        assert (engine.save(connector, prefix).blocks, engine.load(connector, prefix).blocks) == (9, 9)
        first.unlink()
        assert list(connector.stored(prefix)) == [False] + [bool(window)] * 8
