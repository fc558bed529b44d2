import logging

import pytest
import torch
import transformers

import kvconnector as kvc
from kvconnector_transformers import CachedModel, pages

SMALL = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"intermediate_size": 64, "num_key_value_heads": 2, "initializer_range": 0.2}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LOGITS = {"max_new_tokens": 20, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
MLA = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
MODELS = {
    "llama": DECODER,
    "gpt2": SMALL,
    "gemma2": DECODER | {"head_dim": 8, "sliding_window": 20},
    "mistral": DECODER | {"sliding_window": 20},
    "mixtral": DECODER | {"num_local_experts": 4},
    "deepseek_v3": DECODER | MLA | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


def make(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **MODELS.get(kind, {}) | SPECIAL | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(length, seed=0):
    return torch.randint(3, 128, (1, 200), generator=torch.Generator().manual_seed(seed))[:, :length]


def check(cached, tokens, **options):
    """Generate with and without the store. A random model's tokens can hide bad KV, so compare logits too."""
    output = cached.generate(tokens, **LOGITS | options)
    for name in ("salt", "max_offload_tokens", "max_load_tokens", "load_tiers"):
        options.pop(name, None)
    plain = cached.model.generate(tokens, **LOGITS | options)
    assert torch.equal(output.sequences, plain.sequences)
    torch.testing.assert_close(output.logits, plain.logits, atol=2e-4, rtol=2e-4)
    return [transfer.tokens for transfer in cached.loaded], output.sequences


@pytest.mark.parametrize("kind", MODELS)
def test_a_second_wrapper_starts_from_the_stored_prefix(kind):
    with CachedModel(make(kind)) as cold:
        assert check(cold, prompt(70))[0] == [0]
    with CachedModel(make(kind)) as warm:
        assert check(warm, prompt(70))[0] == [64]
        assert check(warm, prompt(64))[0] == [48]
        assert check(warm, torch.cat([prompt(40), prompt(30, 1)], 1))[0] == [32]
        assert check(warm, prompt(5))[0] == [0]


@pytest.mark.parametrize(("cache_output", "reused"), [(True, 48), (False, 32)])
def test_the_next_turn_reuses_the_answer_but_never_its_last_token(cache_output, reused):
    with CachedModel(make(), cache_output=cache_output) as cached:
        _, conversation = check(cached, prompt(44))
        assert conversation.shape[1] == 64
        assert check(cached, torch.cat([conversation, prompt(9, 1)], 1))[0] == [reused]


def test_a_prompt_longer_than_the_pool_moves_in_rounds(monkeypatch):
    monkeypatch.setattr(pages, "_POOL_BYTES", 13_000)
    with CachedModel(make()) as cached:
        check(cached, prompt(180))
        assert check(cached, prompt(180))[0] == [176]
        assert cached.loaded[0].head(7).by_tier == {"dram": 7}


def test_a_padded_batch_shares_kv_with_single_requests():
    batch = torch.cat([prompt(70), torch.cat([torch.zeros(1, 27, dtype=torch.long), prompt(43, 1)], 1)])
    with CachedModel(make()) as cached:
        assert check(cached, batch, attention_mask=(batch != 0).long())[0] == [0, 0]
        assert check(cached, batch, attention_mask=(batch != 0).long())[0] == [48, 32]  # 59 columns are skipped
        assert check(cached, prompt(43, 1))[0] == [32]


def test_beams_start_from_the_stored_prompt():
    with CachedModel(make()) as cached:
        check(cached, prompt(40), num_beams=3)
        assert check(cached, prompt(40), num_beams=3, num_return_sequences=2)[0] == [32]


def test_a_salt_keeps_requests_apart():
    with CachedModel(make()) as cached:
        assert [check(cached, prompt(40), salt=salt)[0] for salt in ("a", "b", None, "a")] == [[0], [0], [0], [32]]


def test_a_damaged_store_still_gives_the_right_answer(store):
    with CachedModel(make(), disk_size=0) as cached:
        check(cached, prompt(70))
        with next(store["dram"].rglob("arena")).open("r+b") as arena:
            arena.seek(2 * 4096)
            arena.write(b"\xff" * 64)
        assert check(cached, prompt(70))[0] == [32]
        assert check(cached, prompt(70))[0] == [64]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].self_attn.k_proj.weight.data.mul_(2),
        lambda model: model.load_state_dict(make(seed=1).state_dict()),
        lambda model: model.model.embed_tokens.weight.detach()[10:30].mul_(-1),
        lambda model: model.double(),
        lambda model: model.set_attn_implementation("eager"),
    ],
    ids=["edited", "reloaded", "edited between the samples", "cast", "another kernel"],
)
def test_a_model_changed_between_calls_misses(change):
    with CachedModel(make()) as cached:
        check(cached, prompt(40))
        change(cached.model)
        assert [check(cached, prompt(40))[0] for _ in range(2)] == [[0], [32]]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"position_ids": torch.arange(40)[None] * 2}, "position_ids"),
        ({"attention_mask": (torch.arange(40) != 9).long()[None]}, "attention_mask"),
        ({"use_cache": False}, "use_cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
    ],
)
def test_a_call_whose_kv_depends_on_more_than_tokens_runs_without_the_store(options, reason, caplog):
    with CachedModel(make()) as cached, caplog.at_level(logging.WARNING, "kvconnector"):
        assert [check(cached, prompt(40), **options)[0] for _ in range(2)] == [[], []]
        assert check(cached, prompt(40))[0] == [0]
    assert [reason in message for message in caplog.messages if "kvconnector" in message] == [True]


def test_kv_computed_under_a_hook_is_never_stored():
    with CachedModel(make()) as cached:
        with cached.model.model.layers[0].mlp.register_forward_hook(lambda module, given, output: -output):
            assert check(cached, prompt(40))[0] == []
        assert check(cached, prompt(40))[0] == [0]


LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 64, "factor": 2.0}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "LlamaForCausalLM.*'dynamic'"),
        (lambda: make(rope_parameters={"rope_type": "longrope", **LONGROPE}), "LlamaForCausalLM.*'longrope'"),
        (lambda: make("mamba", vocab_size=128, hidden_size=16, num_hidden_layers=1), "MambaForCausalLM.*(Layer|state)"),
        (lambda: make("lfm2", **DECODER, layer_types=["conv", "full_attention"]), "Lfm2ForCausalLM.*(Layer|state)"),
        (lambda: make("bert", **SMALL), "BertLMHeadModel.*(cache|after it)"),
        (lambda: make().train(), "training mode"),
        (
            lambda: transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=128, d_model=16, num_layers=1)
            ).eval(),
            "T5ForConditionalGeneration.*encoder-decoder",
        ),
    ],
    ids=["dynamic", "longrope", "mamba", "hybrid", "bidirectional", "training", "t5"],
)
def test_a_model_that_cannot_be_restored_exactly_is_refused_by_name(build, message):
    with pytest.raises(kvc.ConfigError, match=message):
        CachedModel(build())
