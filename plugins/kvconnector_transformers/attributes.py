"""Detects and undoes changes to the state that a model keeps between calls, in the attributes of its modules."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

_TORCH_OWN = frozenset(vars(torch.nn.Module()))
_SMALL = 1024


def summary(model: Any) -> list[Any]:
    """Return a snapshot of `model` that differs from an earlier one if an attribute or a buffer has changed since."""
    found: list[Any] = []
    for module in model.modules():
        attributes = vars(module)
        found += [(name, _summary(attributes[name], 2)) for name in attributes if name not in _TORCH_OWN]
        found += map(_version, module._buffers.values())
    return found


def checkpoint(model: Any) -> Callable[[], None]:
    """Return a function that restores the numbers and tensors that calls leave in modules, such as `rope_deltas`.

    That function skips a module in which anything else has changed. Such a module has initialised itself on first use,
    as quantized layers do, and undoing a part of that would break it.
    """
    before = [(module, dict(vars(module)), _weights(module)) for module in model.modules()]

    def restore() -> None:
        for module, old, weights in before:
            now = vars(module)
            changed = [name for name in now if now[name] is not old.get(name)]
            plain = all(now[name] is None or type(now[name]) in (int, float, torch.Tensor) for name in changed)
            if changed and plain and now.keys() == old.keys() and _weights(module) == weights:
                now.update(old)

    return restore


def _weights(module: Any) -> list[Any]:
    tensors = (*module._parameters.values(), *module._buffers.values())
    # Offloading makes new placeholders on the meta device in every call.
    return [None if tensor is None or tensor.is_meta else _version(tensor) for tensor in tensors]


def _version(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else (id(tensor), 0 if tensor.is_inference() else tensor._version)


def _summary(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        readable = type(value) is torch.Tensor and value.layout == torch.strided
        readable = readable and not (value.is_meta or value.is_quantized)
        return value.tolist() if readable and value.numel() <= _SMALL else _version(value)
    if inspect.ismethod(value):
        return value  # bound methods compare equal, though their ids differ
    if isinstance(value, PreTrainedConfig | GenerationConfig | torch.nn.Module) or not depth:
        return None
    items = value if isinstance(value, dict | list | tuple | set) else getattr(value, "__dict__", None)
    if not items:
        return id(value)
    if len(items) > _SMALL:
        return id(value), len(items)
    return [_summary(item, depth - 1) for item in (items.values() if hasattr(items, "values") else items)]
