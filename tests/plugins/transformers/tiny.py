"""Builds any generating architecture of the installed transformers as a tiny model with random weights."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.plugins.transformers.tiny_cases import OVERRIDES, STARTS

MAPPINGS = (
    "CAUSAL_LM",
    "MULTIMODAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "CAUSAL_IMAGE_MODELING",
    "TEXT_TO_WAVEFORM",
    "VISUAL_QUESTION_ANSWERING",
)
VOCABULARY, WIDTH, LAYERS, WINDOW = 512, 64, 4, 24
MOST_WEIGHTS = 40_000_000

# The first pattern that matches a field's name gives its greatest value.
LIMITS = {
    r"(unpadded_|decoder_|encoder_|src_|tgt_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|keep_window_size|attention_window_size": WINDOW,
    r"(image|patch|crop|window|frame|block|chunk|feature|input_feat|.*image|.*img|.*kernel|.*_chunk)_size": None,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_?dim|d_head|dim_head|d_kv|kv_channels|.*head_size|mamba_d_head|.*_rank|.*state_size|mamba_d_state": 16,
    r".*(key_value|kv)_heads|num_query_groups": 2,
    r".*heads?": 4,
    r".*(n_|num_|hidden_|coder_)layers?|layers|depth|num_blocks|num_layers_per_stack": LAYERS,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r".*experts|zero_expert_num": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r".*(size|dim|dimension|channels?|width|_mlp|_global|_layer_input|vocab|size_base)": WIDTH,
    r"d_model|d_ff|d_inner|dff|dim_ff|n_embd": WIDTH,
}
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth")
MROPE = r"(qwen.*(vl|omni)|glm4v|glm_ocr|paddleocr).*text"


def architectures():
    """Return the model type of each class in transformers' mappings that may generate, by the class's name."""
    found = {}
    for mapping in MAPPINGS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items():
            found.setdefault(name, kind)
    return dict(sorted(found.items()))


def build(name, change=None):
    """Return the class called `name` as a tiny model. `change` edits the arguments of each part's configuration."""
    model_class = getattr(transformers, name)
    config = shrink(_default_config(model_class, architectures()[name]), {}, {}, change)
    with torch.device("meta"):
        outline = model_class(copy.deepcopy(config))
    if (count := sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))) > MOST_WEIGHTS:
        largest = max(outline.state_dict().items(), key=lambda item: item[1].numel())
        raise ValueError(f"it still has {count} weights, as in {largest[0]} {tuple(largest[1].shape)}")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    # The usual initial values make attention nearly uniform and shut some gates, which would hide wrong KV.
    for weight in model.parameters():
        if weight.is_floating_point() and weight.ndim > 1:
            weight.data.normal_(0, max(weight.shape[-1], weight[0].numel() if weight.ndim > 3 else 0, 16) ** -0.5)
        elif weight.is_floating_point():
            weight.data.add_(0.1 * torch.randn_like(weight))
    return model


def _default_config(model_class, kind):
    config_class = model_class.config_class or transformers.CONFIG_MAPPING[kind]
    return config_class(**copy.deepcopy(STARTS.get(config_class.model_type, {})))


def shrink(config, given, tokens, change):
    """Return a small configuration like `config`. Fields that it derives from others are left for it to derive."""
    layers = next((count for name in LAYER_COUNTS if type(count := vars(config).get(name)) is int), None)
    kept = _kept_layers(config, layers)
    arguments = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            spec = getattr(config, "sub_configs_defaults", {}).get(name)
            arguments[name] = shrink(value, spec.init_kwargs if spec else {}, tokens, change)
        elif value is None or not field.init or name in ("transformers_version", "id2label", "label2id"):
            continue
        elif re.search(r"token_ids?$|token_index$|^(pad|bos|eos|unk|mask)_index$", name):
            arguments[name] = _token(value, tokens)
        elif isinstance(value, list | tuple) and name in ("layer_types", "layers_block_type") and len(value) == layers:
            arguments[name] = [value[layer] for layer in kept]
        elif field.default is None and name not in given and name not in ("rope_parameters", "sliding_window"):
            continue
        elif isinstance(value, list | tuple) and len(value) == layers and layers > LAYERS:
            arguments[name] = [_limited(name, value[layer]) for layer in kept]
        else:
            arguments[name] = _limited(name, copy.deepcopy(value))
    names = {field.name for field in dataclasses.fields(config)}
    if "kv_lora_rank" in names and "num_key_value_heads" in names:
        arguments["num_key_value_heads"] = 4
    if "use_cache" in names:
        arguments["use_cache"] = True
    if "is_decoder" in names and not config.is_encoder_decoder:
        arguments["is_decoder"] = True
    if "mrope_section" in (rope := arguments.get("rope_parameters") or {}) or re.search(MROPE, config.model_type):
        rope["mrope_section"] = [2, 3, 3]
    arguments |= copy.deepcopy(OVERRIDES.get(config.model_type or type(config).__name__, {}))
    if vars(config).get("num_kv_shared_layers", -1) == layers:
        arguments["num_kv_shared_layers"] = LAYERS  # an assistant, all of whose KV is another model's
    if change:
        change(config, arguments)
    return type(config)(**arguments)


def _kept_layers(config, count):
    """Choose layers so that each kind is among them."""
    kinds = vars(config).get("layer_types") or vars(config).get("layers_block_type") or []
    if not count or len(kinds) != count or count <= LAYERS:
        return list(range(min(count or 0, LAYERS)))
    first = [*(kinds.index(kind) for kind in dict.fromkeys(kinds)), count - 1, *range(count)]
    return sorted(list(dict.fromkeys(first))[:LAYERS])


def _limited(name, value):
    if isinstance(value, dict):
        return {key: _limited(str(key), item) for key, item in value.items()}
    limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), None)
    return min(value, limit) if limit and type(value) is int else value


def _token(value, tokens):
    """Move a special token to the end of the small vocabulary, to the same place in every part of the model."""
    if isinstance(value, list | tuple):
        return [_token(item, tokens) for item in value]
    return value if type(value) is not int or value < 10 else tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
