"""An audit finds the wrong hits that come back when their fixes are undone, and finds nothing otherwise."""

import random

import pytest
import torch

from kvconnector_transformers import CachedModel, caches, pages, probe
from kvconnector_transformers import model as wrapper
from tests.plugins.transformers import images, tiny
from tests.plugins.transformers.test_generate import check, make, prompt


def counts(cached):
    value = cached.connector.metrics.get_sample_value
    return value("kvconnector_audit_blocks_total"), value("kvconnector_audit_mismatches_total")


def assert_an_audit_mends(model, tokens, blocks, wrong, caplog, **settings):
    with CachedModel(model, **settings) as cached, pytest.raises(AssertionError):
        check(cached, tokens)
    assert cached.loaded[0].blocks == blocks
    with CachedModel(model, audit=1, cache_output=False, **settings) as cached:
        assert check(cached, tokens)[0] == [0]
        assert counts(cached) == (blocks, wrong)
        check(cached, tokens)
        assert counts(cached) == (2 * blocks, wrong)
    assert any("audit" in message for message in caplog.messages)
    with CachedModel(model, **settings) as cached:
        assert check(cached, tokens)[0] == [16 * blocks]


@pytest.mark.parametrize("pool", [32 << 20, 40_000], ids=["at once", "in rounds"])
def test_an_audit_replaces_kv_that_was_computed_with_an_images_positions(pool, monkeypatch, caplog):
    monkeypatch.setattr(pages, "_POOL_BYTES", pool)
    model, tokens = tiny.build("Qwen2_5_VLForConditionalGeneration"), prompt(100) + 10
    with CachedModel(model) as cached, monkeypatch.context() as undone:
        cached.generate(tokens[:, :40], max_new_tokens=1)
        undone.setattr(caches, "positions", lambda *_: None)
        undone.setattr(probe.Probe, "reset_state", lambda *_: None)
        cached.generate(**images.call_with_image(model), max_new_tokens=1)
        cached.generate(tokens, max_new_tokens=1)
    assert_an_audit_mends(model, tokens, 6, 4, caplog)


def test_an_audit_replaces_kv_of_weights_that_the_samples_cannot_tell_apart(caplog):
    base, trained, tokens = make(vocab_size=4096), make(vocab_size=4096), prompt(70).clone()
    tokens[0, 35] = 1001
    trained.get_input_embeddings().weight.data[1001].normal_()
    with CachedModel(base, fingerprint="sampled") as cached:
        cached.generate(tokens, max_new_tokens=1)
    assert_an_audit_mends(trained, tokens, 4, 2, caplog, fingerprint="sampled")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_right_hits_raise_no_alarm_in_any_batch(dtype):
    batch = torch.cat([prompt(70), torch.cat([torch.zeros(1, 27, dtype=torch.long), prompt(43, 1)], 1)])
    with CachedModel(make().to(dtype), audit=1, cache_output=False) as cached:
        for tokens in batch, prompt(100), batch, prompt(43, 1):
            cached.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=2)
            assert not any(transfer.tokens for transfer in cached.loaded)
        assert counts(cached) == (4 + 6 + 2, 0)


def test_the_share_of_audited_hits_follows_the_setting_whatever_the_batch(monkeypatch):
    monkeypatch.setattr(wrapper, "_DRAWS", random.Random(0))
    batch, audited = torch.cat([prompt(20, seed) for seed in range(4)]), 0
    with CachedModel(make(), audit=0.25) as cached:
        cached.generate(batch, max_new_tokens=1)
        for _ in range(60):
            cached.generate(batch, max_new_tokens=1)
            audited += not cached.loaded[0].tokens
        assert 8 <= audited <= 22
        assert counts(cached) == (4 * audited, 0)
