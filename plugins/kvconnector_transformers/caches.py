"""Builds and reads transformers' cache objects, and the arguments that make `generate` continue from one."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import cache_utils

from kvconnector_transformers import support

KV = list[torch.Tensor]  # K and V of each layer in turn, each [batch, heads, tokens, width]


def empty() -> Any:
    """Return a cache that keeps every token in every layer. A sliding layer's mask still hides the old ones."""
    return cache_utils.DynamicCache()


def models_own(model: Any) -> Any:
    """Return the cache that `generate` would make for `model`, whose sliding-window layers drop old tokens."""
    return cache_utils.DynamicCache(config=model.config.get_text_config(decoder=True))


def filled_layers(cache: Any) -> list[int]:
    """Return the numbers of the layers with KV. A layer that shares another's or attends only to images has none."""
    return [number for number, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None]


def read(cache: Any) -> KV:
    layers = [cache.layers[number] for number in filled_layers(cache)]
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def fill(cache: Any, layers: Sequence[int], kv: KV, columns: int) -> Any:
    """Copy the first `columns` of `kv` into `layers` of `cache`, and return it. `kv` is emptied, to free memory."""
    for layer in layers if columns else ():
        keys, values = kv.pop(0), kv.pop(0)
        cache.update(keys[:, :, :columns], values[:, :, :columns], layer)
    return cache


def arguments(model: Any, input_ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> dict[str, Any]:
    """Return the arguments with which `generate` computes only the columns that `cache` lacks."""
    name = "cache" if support.accepts(model, "cache") else "past_key_values"
    extra = {"attention_mask": mask, name: cache}
    # Given a cache, a model may assume that the call continues its previous one, and add that call's
    # offsets to the positions (Qwen2-VL's `rope_deltas`). So pass the positions of a call with no cache.
    if cache.get_seq_length() and (cold := positions(model, input_ids, mask)) is not None:
        extra["position_ids"] = cold
    return extra


def positions(model: Any, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor | None:
    """Return the `position_ids` that `generate` gives a prompt with no cache, if it gives any."""
    prepare = getattr(support.unwrapped(model), "_prepare_position_ids_for_generation", None)
    if prepare is None or not support.accepts(model, "position_ids"):
        return None
    found: torch.Tensor | None = prepare(input_ids, {"attention_mask": mask})
    return found
