"""Works out how many bytes of KV a model keeps for each token."""

import json
import os
from pathlib import Path
from typing import Any

from kvconnector.cli.bench.shapes import BLOCK_SIZE, SHAPES
from kvconnector.settings import read_config_file

_INSTEAD = f"use a model's folder or Hub id, one of {', '.join(SHAPES)}, or --bytes-per-token"


def bytes_per_token(model: str) -> int:
    """Return the bytes of KV per token for `model`: a shape of `kvconnector bench`, a folder or a Hub id.

    For the last two it reads config.json and assumes 16-bit KV. Raises `ValueError` if that gives no size.
    """
    if shape := SHAPES.get(model.lower()):
        return shape.block_bytes // BLOCK_SIZE
    path = _config_path(model)
    try:
        config = json.loads(read_config_file(path, "--model"))
        size = 2 * _elements(config.get("text_config") or config)
    except (AttributeError, json.JSONDecodeError, KeyError, RecursionError, TypeError, ZeroDivisionError):
        size = 0
    if type(size) is not int or size <= 0:
        raise ValueError(f"{str(path)!r} does not give the model's layers and heads: use --bytes-per-token")
    return size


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


def _elements(config: dict[str, Any]) -> Any:
    def first(*names: str) -> Any:
        return next((config[name] for name in names if config.get(name) is not None), None)

    layers = first("num_hidden_layers", "n_layer", "num_layers")
    layers -= sum("linear" in kind or "mamba" in kind for kind in config.get("layer_types") or ())
    if config.get("kv_lora_rank"):
        return layers * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    heads = first("num_attention_heads", "n_head")
    kv_heads = first("num_key_value_heads") or (1 if config.get("multi_query") else heads)
    return 2 * layers * kv_heads * (first("head_dim") or first("hidden_size", "n_embd") // heads)
