"""Decides whether a model's cache can be restored exactly, and finds out its shapes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils

from kvconnector import ConfigError

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope", "su")
_PROBE_TOKENS = 6


def cache_argument(model: Any) -> str:
    """Return the name under which this version of transformers passes a cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def new_cache() -> Any:
    """Return a cache that keeps every token in every layer. A sliding layer's mask still hides the old ones."""
    return cache_utils.DynamicCache()


def kv_tensors(cache: Any) -> list[torch.Tensor]:
    """Return K and V of each layer in turn, each `[batch, heads, tokens, width]`."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def probe(model: Any) -> list[torch.Tensor]:
    """Return the KV of a few tokens, or raise a `ConfigError` that names the model and what stands in the way."""
    if not hasattr(model, "generate") or not hasattr(model, "config"):
        raise ConfigError(f"{type(model).__name__} is not a transformers model that can generate")
    if obstacle := next(_obstacles(model), None):
        raise _refusal(model, obstacle)
    first, second = (_kv_of(model, [*range(3, _PROBE_TOKENS + 1), last, last]) for last in (1, 2))
    if not first or any(kv is None or kv.ndim != 4 or kv.shape[::2] != (1, _PROBE_TOKENS) for kv in first):
        raise _refusal(model, "its cache is not one key and one value for each token in each layer")
    for one, other in zip(first, second, strict=True):
        shared, again = one[:, :, :-2].double(), other[:, :, :-2].double()
        # Experts see batches of different sizes in the two runs, so the last bits may differ.
        if (shared - again).norm() > max(4 * torch.finfo(one.dtype).eps, 1e-5) * shared.norm():
            raise _refusal(model, "the KV of a token depends on the tokens after it")
    return first


def _refusal(model: Any, obstacle: str) -> ConfigError:
    name = getattr(model.config, "name_or_path", "")
    return ConfigError(f"{type(model).__name__}{f' ({name!r})' if name else ''} cannot use kvconnector: {obstacle}")


def _obstacles(model: Any) -> Iterator[str]:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        yield "it is an encoder-decoder model, whose KV depends on the encoder's input"
    if model.training:
        yield "it is in training mode; call model.eval() first"
    if getattr(model, "peft_config", None):
        yield "it has a PEFT adapter, which can be switched without a change of weights; merge the adapter first"
    if any(parameter.device.type == "meta" for parameter in model.parameters()):
        yield "some of its weights are offloaded, so they cannot be identified"
    for kind in _rope_types(config.to_dict()):
        if any(word == kind or word in kind.split("_") for word in _LENGTH_DEPENDENT_ROPE):
            yield f"its RoPE scaling is {kind!r}, so its KV depends on the total length"
    if getattr(config, "use_dynamic_ntk", False):
        yield "it uses dynamic NTK scaling, so its KV depends on the total length"
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        yield "it keeps a state of its own, which is not a key and a value for each token"
    for layer in cache_utils.DynamicCache(config=config).layers:
        if type(layer).__name__ not in _PLAIN_LAYERS:
            yield f"its cache has a {type(layer).__name__}, which cannot be restored exactly"


def _rope_types(config: Any, inside_rope: bool = False) -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _rope_types(value, inside_rope or "rope" in str(name))
        elif isinstance(value, str) and (name == "rope_type" or (inside_rope and name == "type")):
            yield value


def _kv_of(model: Any, tokens: list[int]) -> list[torch.Tensor]:
    cache = new_cache()
    with torch.no_grad():
        model(input_ids=torch.tensor([tokens], device=model.device), use_cache=True, **{cache_argument(model): cache})
    return kv_tensors(cache)
