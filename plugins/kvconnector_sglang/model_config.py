"""Checks the served model's config.json for settings that make its KV unsafe to store, or that contradict its pool."""

import logging
from typing import Any

from sglang.srt.runtime_context import get_model

import kvconnector as kvc

logger = logging.getLogger("kvconnector")

# These model types have ordinary attention in every layer, so the shape of their KV follows from config.json.
_PLAIN = frozenset({"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"})


def check_rope(config: dict[str, Any]) -> None:
    """Raise `ConfigError` if SGLang may switch LongRoPE's factors, which it does for a whole batch at once."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "longrope" not in (rope.get("rope_type"), rope.get("type")):
        return
    if all(rope.get(f"short_{name}") == rope.get(f"long_{name}") for name in ("factor", "mscale")):
        return
    longest = config.get("max_position_embeddings")
    limit = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings") or longest
    if limit and (get_model().context_length or longest or limit) > limit:
        raise kvc.ConfigError(
            f"with this model's longrope, a position past {limit} anywhere in a batch changes the KV of every request "
            f"in it, so a page's key does not say what it holds: set --context-length to {limit} or less"
        )


def compare_shape(config: dict[str, Any], host: Any, ranks: int, stages: int) -> None:
    """Warn if the main pool `host` is smaller than `config` calls for on one of `ranks` and `stages`.

    A larger pool is normal: an attention backend may pad it, and a draft model adds layers. The pool's shape is in
    every key, so a difference causes no wrong hit. It suggests that the files are not those of the loaded model.
    """
    sizes = [config.get(name) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")]
    if config.get("model_type") not in _PLAIN or not all(sizes) or not hasattr(host, "head_num"):
        return
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    least = (layers if stages == 1 else 1, max(1, (config.get("num_key_value_heads") or heads) // ranks), width)
    found = (host.layer_num, host.head_num, host.head_dim)
    if "fp4" not in get_model().kv_cache_dtype and any(has < needs for has, needs in zip(found, least, strict=True)):
        logger.warning(
            "kvconnector found %d layers and %d KV heads of width %d in SGLang's pool, but config.json calls for "
            "%d, %d and %d: check that the model's files are those that the server loaded",
            *found,
            *least,
        )
