"""Works out how many bytes of KV a model keeps for each token, or says why its configuration does not tell."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvconnector.cli.bench.shapes import BLOCK_SIZE, SHAPES
from kvconnector.cli.replay import layers
from kvconnector.cli.replay.layers import Kind, number, optional_number
from kvconnector.keys.layout import MAX_BLOCK_BYTES
from kvconnector.keys.weights.checkpoint import read_json

_INSTEAD = f"use a model's folder or Hub id, one of {', '.join(SHAPES)}, or --bytes-per-token"
_ITEM_BYTES = 2
_TEXT_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
_KV_HEADS = ("num_key_value_heads", "n_head_kv", "num_kv_heads", "n_kv_heads", "kv_n_heads", "num_attention_groups")
_HEAD_SIZES = ("attention_head_dim", "head_dim", "hidden_size_per_head", "kv_channels")

# Entries that, when set, show a cache which the rules here would get wrong.
_UNSIZED = {
    r"index(er)?_(head_dim|topk)|compress_rat(io|e)s|sparse_attention_config": "sparse or compressed attention",
    r"is_encoder_decoder|cross_attention_layers|encoder_layers": "an encoder or cross-attention",
    r"use_cla|kv_source_layer_ids|kv_reuse_.*|mb_per_layer": "layers that share KV",
    r"total_ut_steps|loop_num|n_recurrent_loops|num_layers_per_stack|zero_expert_num": "several attentions in a layer",
    r"attention_other_setting|num_key_value_heads_per_layer|num_query_heads": "heads that differ between layers",
}
_UNSIZED_TYPES = {
    "minicpm3": "a cache whose size differs between engines",
    "mimo_v2_flash": "heads that differ between layers",
}


@dataclass(frozen=True)
class TokenSize:
    """The bytes of KV for one token, and sentences on what the store holds besides or less."""

    bytes: int
    notes: tuple[str, ...] = ()


def of_model(model: str) -> TokenSize:
    """Return the size of a token in `model`: a shape of `kvconnector bench`, a folder or a Hub id.

    For the last two it reads config.json and assumes 16-bit KV. Raises `ValueError` if that gives no certain size.
    """
    if shape := SHAPES.get(model.lower()):
        return TokenSize(shape.block_bytes // BLOCK_SIZE)
    config = read_json(path := _config_path(model))
    try:
        return _size(_text_model(config))
    except ValueError as error:
        raise ValueError(f"{str(path)!r} {error}: use --bytes-per-token") from None


def _config_path(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if model and path.exists():
        return path / "config.json" if path.is_dir() else path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except ImportError:
        raise ValueError(f"--model {model!r} is no folder, and huggingface_hub is not installed: {_INSTEAD}") from None
    except (OSError, ValueError):
        raise ValueError(f"--model {model!r} is no folder, and the Hub did not provide it: {_INSTEAD}") from None


def _text_model(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("is not a JSON object")
    for name in _TEXT_MODELS:
        config = layers.section(config, name) or config
    for pattern, feature in _UNSIZED.items():
        if entry := next((name for name, value in config.items() if value and re.fullmatch(pattern, name)), None):
            raise ValueError(f"has {entry[:40]}, and no size is known for a model with {feature}")
    if feature := _UNSIZED_TYPES.get(str(config.get("model_type")), ""):
        raise ValueError(f"is of a {config['model_type']} model, which has {feature}")
    return dict(config) | layers.section(config, "attn_config")


def _size(config: dict[str, Any]) -> TokenSize:
    kinds = layers.kinds(config)
    sizes = list(_layer_sizes(config, kinds))
    if not (total := sum(sizes)):
        raise ValueError("has no attention layer, so the model keeps nothing for each token")
    if total > MAX_BLOCK_BYTES:
        raise ValueError(f"gives {total:,} bytes for a token, which is over the 1 GiB limit for a block")
    notes = []
    if windows := sum(size for size, kind in zip(sizes, kinds, strict=True) if Kind.WINDOW in kind):
        notes.append(
            f"Layers with a window make up {windows / total:.0%} of a token's size. "
            "vLLM stores those for only some blocks, and so needs less memory."
        )
    if any(Kind.STATE in kind for kind in kinds):
        notes.append("The sizes leave out the state of Mamba and linear layers, which is stored for only some blocks.")
    return TokenSize(total, tuple(notes))


def _layer_sizes(config: dict[str, Any], kinds: list[Kind]) -> Iterator[int]:
    overrides = {name.lstrip("0"): entries for name, entries in layers.section(config, "per_layer_config").items()}
    for place, kind in enumerate(kinds):
        if not kind & (Kind.FULL | Kind.WINDOW):
            yield 0
            continue
        own = layers.section(overrides, str(place).lstrip("0")) | _own_entries(config, place, kind)
        yield _ITEM_BYTES * _elements(ChainMap(own, config))


def _own_entries(config: dict[str, Any], place: int, kind: Kind) -> dict[str, Any]:
    """Return the entries in which one layer differs from the model, under the names that they have for the model."""
    if config.get("block_configs"):
        group = number(layers.section(config["block_configs"][place], "attention"), "n_heads_in_group")
        return {"num_key_value_heads": number(config, "num_attention_heads") // group}
    if Kind.WINDOW in kind:
        names = {name: f"swa_{name}" for name in ("num_key_value_heads", "head_dim", "v_head_dim")}
    else:
        names = {"head_dim": "global_head_dim"}
        if config.get("attention_k_eq_v"):
            names["num_key_value_heads"] = "num_global_key_value_heads"
    return {name: config[own] for name, own in names.items() if config.get(own)}


def _elements(layer: Mapping[str, Any]) -> int:
    """Return how many values one attention layer keeps for a token."""
    if latent := optional_number(layer, "kv_lora_rank"):
        return latent + number(layer, "qk_rope_head_dim", least=0)
    heads = number(layer, "num_attention_heads", "n_head", "n_heads", "num_heads")
    if layer.get("multi_query") and not layer.get("new_decoder_architecture"):
        kv_heads = 1
    elif layer.get("multi_query_attention"):
        kv_heads = number(layer, "multi_query_group_num")
    else:
        kv_heads = optional_number(layer, *_KV_HEADS) or heads
    key = optional_number(layer, *_HEAD_SIZES) or number(layer, "hidden_size", "n_embd", "n_embed", "d_model") // heads
    return kv_heads * (key + (optional_number(layer, "v_head_dim") or key))
