"""Refuses a model whose configuration already shows that its cache cannot be restored exactly."""

import inspect
from collections.abc import Iterator
from typing import Any

from transformers import cache_utils

from kvconnector import ConfigError

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope", "su")


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel` or a compiled module, which hide its methods' signatures."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def accepts(model: Any, name: str) -> bool:
    """Say whether the model's `forward` has a parameter called `name`."""
    return name in inspect.signature(unwrapped(model).forward).parameters


def check(model: Any) -> None:
    """Raise a `ConfigError` that names `model` and the reason, if it is unsupported. The model is not run."""
    if not hasattr(model, "generate") or not hasattr(model, "config"):
        raise ConfigError(f"{type(model).__name__} is not a transformers model that can generate")
    if obstacle := next(_obstacles(unwrapped(model)), None):
        raise refusal(model, obstacle)


def refusal(model: Any, obstacle: str) -> ConfigError:
    name = getattr(model.config, "name_or_path", "")
    kind = type(unwrapped(model)).__name__
    return ConfigError(f"{kind}{f' ({name!r})' if name else ''} cannot use kvconnector: {obstacle}")


def _obstacles(model: Any) -> Iterator[str]:
    if model.config.is_encoder_decoder:
        yield "it is an encoder-decoder model, whose KV depends on the encoder's input"
    if model.training:
        yield "it is in training mode; call model.eval() first"
    first, *others = inspect.signature(model.generate).parameters.values()
    takes_tokens = first.name in ("inputs", "input_ids") or first.kind is first.VAR_POSITIONAL
    needs_more = any(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in others)
    if not takes_tokens or needs_more or not hasattr(model, "_supports_default_dynamic_cache"):
        yield "its generate does not continue a prompt of tokens"
    config = model.config.get_text_config(decoder=True)
    for kind in _rope_types(config.to_dict()):
        if any(word in kind.split("_") for word in _LENGTH_DEPENDENT_ROPE):
            yield f"its RoPE scaling is {kind!r}, so its KV depends on the total length"
    if getattr(config, "use_dynamic_ntk", False):
        yield "it uses dynamic NTK scaling, so its KV depends on the total length"
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        yield "it keeps a state of its own, which is not a key and a value for each token"
    try:
        layers = cache_utils.DynamicCache(config=config).layers
    except (AttributeError, KeyError, TypeError) as error:
        yield f"its configuration describes no cache of keys and values ({error!r})"
    else:
        for layer in layers:
            if type(layer).__name__ not in _PLAIN_LAYERS:
                yield f"its cache has a {type(layer).__name__}, which cannot be restored exactly"


def _rope_types(config: Any, inside_rope: bool = False) -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _rope_types(value, inside_rope or "rope" in str(name))
        elif isinstance(value, str) and (name == "rope_type" or (inside_rope and name == "type")):
            yield value
