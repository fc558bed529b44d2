"""Tiny models with random weights, saved as real checkpoints."""

import hashlib
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 256
HIDDEN = 128
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
    # At the usual 0.02, attention is near uniform and the output hardly depends on the KV.
    "initializer_range": 0.2,
}
_KINDS = {
    "llama": {},
    "gemma2": {"num_hidden_layers": 4, "head_dim": 32, "sliding_window": 64},
    "deepseek_v2": {  # the CPU build's kernel takes only these head sizes
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "initializer_range": 0.1,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
}


def inspect_models_in_process():
    """vLLM imports itself anew in a subprocess for each architecture, to keep CUDA out of this one."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def checkpoint(folder, kind="llama", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _KINDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def adapter(folder, seed):
    """A LoRA adapter for the Llama, which changes V."""
    folder.mkdir(exist_ok=True)
    generator, weights = torch.Generator().manual_seed(seed), {}
    for layer in range(_SIZES["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        weights[f"{name}.lora_A.weight"] = torch.randn(8, HIDDEN, generator=generator) / 5
        weights[f"{name}.lora_B.weight"] = torch.randn(HIDDEN // 2, 8, generator=generator) / 5
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def describe(adapter_folder):
    """A digest of an adapter's weights, which stands for loading them."""
    return hashlib.sha256(Path(adapter_folder, "adapter_model.safetensors").read_bytes()).hexdigest()
