"""Reads the weights that accelerate has offloaded to host memory or to disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvconnector import ConfigError

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class _Offloaded:
    """A weight that the model holds as a `placeholder` without data, and loads from `source[key]` for each use."""

    name: str
    placeholder: torch.Tensor
    source: Mapping[str, Any]
    key: str

    def load(self) -> Any:
        """Return what the forward pass computes with, or raise a `ConfigError`."""
        try:
            value = self.source[self.key]
        except Exception as error:  # each file format has errors of its own
            raise ConfigError(f"the offloaded weight {self.name!r} cannot be read: {error!r}") from error
        if type(value) not in _PLAIN:
            return value
        if type(self.placeholder) in _PLAIN:
            return value.detach().to(self.placeholder.dtype)
        # accelerate wraps the data in the placeholder's class again, with its attributes and the scales of int8 rows.
        scales = self.key.replace("weight", "SCB")
        attributes = {name: held for name, held in vars(self.placeholder).items() if name not in ("module", "CB")}
        if value.dtype == torch.int8 and scales in self.source:
            attributes["SCB"] = self.source[scales]
        return type(self.placeholder), value, attributes


class _Loading(Mapping[str, Any]):
    """Loads each offloaded weight only when it is asked for, so that they are never all in memory."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Any:
        weight = self._weights[name]
        return weight.load() if isinstance(weight, _Offloaded) else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def hooks(module: torch.nn.Module) -> list[Any]:
    """Return the hooks that accelerate has wrapped around the module's `forward`."""
    pending, found = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else [], []
    while pending:
        hook = pending.pop(0)
        if type(hook).__name__ == "SequentialHook":
            pending += hook.hooks
        else:
            found.append(hook)
    return found


def with_offloaded(model: Any, tensors: dict[str, Any]) -> Mapping[str, Any]:
    """Return `tensors` with the data of each offloaded weight, under the names that they have without offloading."""
    offloaded = {}
    for path, module in model.named_modules():
        for hook in hooks(module):
            if not getattr(hook, "offload", False):
                continue
            from accelerate.utils import named_module_tensors  # type: ignore[import-untyped]

            # The hook loads these before each pass, even if other data has been assigned to the module since.
            for key, tensor in named_module_tensors(
                module, include_buffers=hook.offload_buffers, recurse=hook.place_submodules, remove_non_persistent=True
            ):
                name = f"{path}.{key}" if path else key
                offloaded[name] = _Offloaded(name, tensor, hook.weights_map, key)
    if not offloaded:
        return tensors
    weights = tensors | offloaded
    # Offloading unties weights, while `named_parameters` lists a tied weight only under its first name.
    order = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pair in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if all(name in weights and name in order for name in pair) and _equal(
            *(_Loading(weights)[name] for name in pair)
        ):
            del weights[max(pair, key=order.index)]
    return _Loading(weights)


def _equal(one: Any, other: Any) -> bool:
    if type(one) not in _PLAIN or type(other) not in _PLAIN or one.is_meta or other.is_meta:
        return False
    return bool(one.dtype == other.dtype) and torch.equal(one.cpu(), other.cpu())
