"""Wrong hits on real engines: each is closed and, with its fix undone, found by an audit."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.plugins.vllm import models
from tests.plugins.vllm.engine.process import OURS, TINY, Engine, assert_same, cached, prompt

TEXT = prompt(170)
ROWS = torch.randn(170, models.HIDDEN, generator=torch.Generator().manual_seed(0)).numpy()


def with_settings(**settings):
    return {"kv_transfer_config": OURS | {"kv_connector_extra_config": settings}}


def mixed(embedded, length=170):
    """vLLM's own hash takes an embedded position for token 0, and so cannot tell two of these apart."""
    tokens = [0 if 4 <= at < 8 else token for at, token in enumerate(TEXT["prompt_token_ids"][:length])]
    is_token = [at not in embedded for at in range(length)]
    return {"prompt_token_ids": tokens, "prompt_embeds": ROWS[:length], "prompt_is_token_ids": is_token}


def audits(engine):
    return [engine.metric(f"audit_{name}_total") for name in ("blocks", "mismatches")]


def test_vllms_own_wrong_hit_is_not_stored_and_an_audit_finds_it_where_it_is(llama):
    options, second = TINY | {"enable_prompt_embeds": True}, mixed(range(4, 6))
    with Engine(llama, **options, enable_prefix_caching=True) as writer:
        assert cached(writer.generate([mixed(range(4, 8), 130), second])) == [0, 128]
        writer.trust_own_cache()
        writer.generate([mixed(range(4, 8), 130) | {"cache_salt": "undone"}, second | {"cache_salt": "undone"}])
    with Engine(llama, **options, **with_settings(audit=1)) as auditor:
        right = auditor.generate([second])
        assert cached(right) == [0] and audits(auditor) == [0, 0]
        auditor.generate([second | {"cache_salt": "undone"}])
        blocks, mismatches = audits(auditor)
        assert blocks == 5 and mismatches > 0
        auditor.generate([second | {"cache_salt": "undone"}])
        assert audits(auditor) == [10, mismatches]


def test_one_trained_embedding_misses_and_an_audit_finds_it_under_the_sampled_fingerprint(llama, tmp_path):
    weights = load_file(Path(llama, "model.safetensors"))
    token = next(token for token in TEXT["prompt_token_ids"] if 10 < token < 70)  # between the samples
    weights["model.embed_tokens.weight"][token].neg_()
    save_file(weights, Path(tuned := shutil.copytree(llama, tmp_path / "tuned"), "model.safetensors"))
    with Engine(llama, **TINY, **with_settings(fingerprint="sampled")) as engine:
        engine.generate([TEXT])
    with Engine(str(tuned), **TINY, **with_settings(fingerprint="sampled", audit=1)) as engine:
        right = engine.generate([TEXT])
        blocks, mismatches = audits(engine)
        assert cached(right) == [0] and blocks == 5 and mismatches > 0
    with Engine(str(tuned), **TINY) as engine:  # adopts what the audit put in place
        answers = engine.generate([TEXT])
    assert cached(answers) == [160]
    assert_same(answers, right)
    with Engine(llama, **TINY) as engine:
        assert cached(engine.generate([TEXT])) == [0]
