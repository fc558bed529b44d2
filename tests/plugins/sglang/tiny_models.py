"""Writes models and adapters with random weights, small enough for a whole server on a CPU."""

import json

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY, WIDTH, LAYERS = 256, 64, 2
# Weights this large make attention sharp, so that one wrong page changes the answer.
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}


def _save(folder, config, seed):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def llama(folder, seed=0):
    return _save(folder, transformers.LlamaConfig(**_SHAPE), seed)


def deepseek(folder):
    """A model with MLA, and no experts."""
    latent = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
    dense = {"first_k_dense_replace": LAYERS, "moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    # On a CPU, SGLang has no other RoPE for this model.
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 2.0, "original_max_position_embeddings": 1024}
    config = transformers.DeepseekV3Config(**_SHAPE, **latent, rope_parameters=rope, **dense)
    return _save(folder, config, 0)


def adapter(folder, seed):
    """A LoRA adapter for `llama`, which changes every layer's K and V."""
    generator, rank, modules = torch.Generator().manual_seed(seed), 8, ["q_proj", "k_proj", "v_proj"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": (
            torch.randn(shape, generator=generator).bfloat16() / 5
        )
        for layer in range(LAYERS)
        for module in modules
        for half, shape in (("A", (rank, WIDTH)), ("B", (WIDTH, rank)))
    }
    folder.mkdir(exist_ok=True, parents=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
