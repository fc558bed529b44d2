"""What the rules in `tiny.py` cannot guess, by the model type of a configuration or of a part of one."""

ROPE = {"rope_type": "default", "rope_theta": 1e4}
HEADS = {"head_dim": 16, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 4}
VISION_TOKENS = {"vision_start_token_id": 400, "vision_end_token_id": 401}
CODEC = {"num_filters": 2}
SIGLIP = {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 14}
IMAGE_CODES = {"<image>": 400, "<|extra_200|>": 401}

# Arguments without which the default configuration cannot be made.
STARTS = {
    "gemma4_assistant": {
        "text_config": {"model_type": "gemma4_text", "num_hidden_layers": 4, **ASSISTANT},
    },
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "gemma4_unified_assistant": {
        "text_config": {"model_type": "gemma4_unified_text", "num_hidden_layers": 4, "num_kv_shared_layers": 4},
    },
    "aya_vision": {"vision_config": SIGLIP},
    "deepseek_vl_hybrid": {"vision_config": SIGLIP | {"patch_size": 16, "image_size": 64}},
    "fast_vlm": {"vision_config": SIGLIP},  # in place of a tower from timm
    "granite4_vision": {"vision_config": SIGLIP | {"image_size": 336}, "vision_feature_select_strategy": "full"},
}

# Arguments of the small configuration.
OVERRIDES = {
    "apertus1p5": {"image_token_offset": 384, "audio_token_offset": 448},
    "aria": {"projector_patch_to_query_dict": {49: 16}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [64, 64], "global_attn_indexes": []},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 2], "attn_resolutions": []},
    "gemma4_unified_vision": {"output_proj_dims": 64},
    "gemma3": {"mm_tokens_per_image": 49},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": []},
    "idefics3_vision": {"image_size": 128},
    "kosmos_2_5_vision_model": {"patch_embed_hidden_size": 768},
    "llama4_vision_model": {"intermediate_size": 256, "image_size": 56},
    "smolvlm_vision": {"image_size": 128},
    "vipllava": {"vision_feature_layers": [-2, 1]},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "chameleon": {
        "vocabulary_map": IMAGE_CODES | {f"IMGIMG{chr(65 + n // 10)}{chr(65 + n % 10)}Z": 320 + n for n in range(64)}
    },
    "chameleon_vqgan": {"num_embeddings": 64, "resolution": 32, "channel_multiplier": [1, 1]},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [4, 2, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "mlp_layer_types": ["dense"] * 4},
    "emu3": {"vocabulary_map": IMAGE_CODES | {f"<|visual token {n:06}|>": 320 + n for n in range(64)}},
    "ernie4_5_vl_moe_text": {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}, "moe_intermediate_size": [64, 32]},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16},
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4},
    "gemma3n_text": SHARED_KV,
    "gemma4_text": SHARED_KV,
    "glm4v_moe_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 24},
    "granitemoehybrid": MAMBA,
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS,
    "hunyuan_vl_text": HEADS | {"rope_parameters": ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "hy_v4_vl_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 4},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": 64, "num_filters": 4},
    "ministral": HEADS,
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128, "image_size": 56},
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "moonshine_streaming": HEADS,
    "muse_spark_audio": {"hidden_sizes": [64] * 4},
    "nemotron": HEADS,
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_5_omni_thinker": VISION_TOKENS,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_thinker": VISION_TOKENS,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p5": {"sliding_window": 24},
    "vibevoice_acoustic_tokenizer": CODEC,
    "vibevoice_acoustic_tokenizer_decoder": CODEC,
    "vibevoice_acoustic_tokenizer_encoder": CODEC,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "FunAsrNanoAdaptorConfig": {"intermediate_size": 16},
}
