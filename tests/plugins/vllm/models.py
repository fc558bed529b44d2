"""Tiny models with random weights, saved as real checkpoints."""

import hashlib
import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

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


def vision_checkpoint(folder):
    """A Llava whose words are the numbers from 3 on, and whose images of 32 by 32 pixels take 16 tokens."""
    words = ["<s>", "</s>", "<image>", *map(str, range(3, VOCABULARY))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "3"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=32, crop_size=32),
        transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, extra_special_tokens={"image_token": words[2]}),
        patch_size=8,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    ).save_pretrained(folder)
    tower = {"image_size": 32, "patch_size": 8, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    language = _SIZES | {"architectures": ["LlamaForCausalLM"]}
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=tower, text_config=language, image_token_index=2)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names of the published checkpoints, which have one more level.
    saved = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    renamed = {name.replace("vision_tower", "vision_tower.vision_model"): weight for name, weight in saved.items()}
    save_file(renamed, folder / "model.safetensors")
    return folder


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
