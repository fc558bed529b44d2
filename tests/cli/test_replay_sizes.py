"""`replay --model` gives the size of a token's KV for each way of describing layers, or refuses."""

import json

import pytest

from kvconnector.cli.replay import sizes

BASE = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 128}
LAYER = 2 * 2 * 16 * 2  # K and V of two heads of 16 values of two bytes
MIXED = ["sliding_attention"] * 3 + ["full_attention"]
BLOCKS = [{"no_op": True}, {"replace_with_linear": True}, {"n_heads_in_group": 8}, {"n_heads_in_group": 2}]


@pytest.fixture
def config(tmp_path):
    def config(content):
        (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(BASE | content))
        return str(tmp_path)

    return config


@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ({}, 4 * LAYER),
        ({"layer_types": ["linear_attention", "conv", "mamba", "full_attention"]}, LAYER),
        ({"layer_types": ["full_attention"] * 5}, 4 * LAYER),
        ({"hybrid_override_pattern": "M*E-", "mamba_head_dim": 4}, LAYER),
        ({"layers_block_type": ["mamba", "hybrid"] * 2, "attention_head_dim": 32, "kv_channels": 16}, 4 * LAYER),
        ({"block_types": ["recurrent", "recurrent", "attention"]}, LAYER),
        ({"attn_layer_period": 2, "attn_layer_offset": 0}, 2 * LAYER),
        ({"attn_layer_indices": [1, 3]}, 2 * LAYER),
        ({"full_attn_idxs": [0]}, LAYER),
        ({"attn_type_list": [0, 0, 0, 1]}, LAYER),
        ({"full_attention_interval": 3}, LAYER),
        ({"layer_group_size": 2}, 2 * LAYER),
        ({"model_type": "falcon_h1", "mamba_d_ssm": 8}, 4 * LAYER),
        ({"linear_attn_config": {"full_attn_layers": [4]}, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 1152),
        ({"block_configs": [{"attention": block} for block in BLOCKS]}, LAYER // 2 + 2 * LAYER),
        ({"num_kv_shared_layers": 3}, LAYER),
        ({"kv_sharing_modes": ["full", "reuse"] * 2}, 2 * LAYER),
        ({"layer_types": MIXED, "global_head_dim": 32}, 5 * LAYER),
        ({"layer_types": MIXED, "attention_k_eq_v": True, "num_global_key_value_heads": 4}, 5 * LAYER),
        ({"layer_types": MIXED, "per_layer_config": {"00": {"head_dim": 32}, "03": {"head_dim": 32}}}, 6 * LAYER),
        ({"hybrid_layer_pattern": [0, 1, 1, 1], "swa_num_key_value_heads": 4}, 7 * LAYER),
        ({"v_head_dim": 8}, 3 * LAYER),
        ({"multi_query": True}, 2 * LAYER),
        ({"multi_query": True, "new_decoder_architecture": True}, 4 * LAYER),
        ({"multi_query_attention": True, "multi_query_group_num": 4}, 8 * LAYER),
        ({"thinker_config": {"text_config": BASE | {"num_hidden_layers": 1}}}, LAYER),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_only_the_layers_that_keep_kv_count_and_each_by_its_own_heads(config, entries, size):
    assert sizes.of_model(config(entries)).bytes == size


def test_windows_and_states_are_mentioned(config, cli, tmp_path):
    (tmp_path / "trace").write_text('{"input_length": 512, "hash_ids": [1]}')
    model = config({"layer_types": ["sliding_attention", "full_attention", "mamba", "mlp"]})
    said = cli("replay", tmp_path / "trace", "--model", model).out
    assert "window make up 50%" in said and "leave out the state" in said


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"num_hidden_layers": 10**400}, "as num_hidden_layers"),
        ({"num_hidden_layers": 5000}, "limit of 4,096"),
        ({"head_dim": "128"}, "as head_dim"),
        ({"head_dim": -1, "num_key_value_heads": -1}, "as num_key_value_heads"),
        ({"head_dim": 1 << 24, "num_key_value_heads": 1 << 24}, "1 GiB"),
        ({"num_attention_heads": 0}, "as num_attention_heads"),
        ({"layer_types": "mamba"}, "list as layer_types"),
        ({"layer_types": ["full_attention"]}, "kinds of 1 layers"),
        ({"layer_types": ["novel_attention"] * 4}, "'novel_attention'"),
        ({"block_configs": [1] * 4}, "JSON object"),
        ({"text_config": [1]}, "JSON object as text_config"),
        ({"model_type": "mamba2"}, "no attention layer"),
        ({"mamba_d_state": 16}, "which layers have attention"),
        ({"index_topk": 2048}, "sparse or compressed"),
        ({"cross_attention_layers": [3]}, "cross-attention"),
        ({"use_cla": True}, "share KV"),
        ("[]", "not a JSON object"),
        ("[" * 100_000, "100 levels"),
        ("9" * 5000, "digits"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_configuration_that_gives_no_certain_size_is_refused_by_name(config, content, cause):
    with pytest.raises(ValueError, match=f"config.json' .*{cause}"):
        sizes.of_model(config(content))
