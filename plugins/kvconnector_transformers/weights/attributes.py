"""Finds the values that affect a model's output but are neither parameters nor buffers: its modules' attributes."""

import enum
import functools
import logging
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from kvconnector_transformers.weights import code, offload

# The configuration decides the classes and options of these packages' modules, so only their tensors count.
_BUILT_IN = ("torch.nn.modules.", "transformers.")
_CONFIGURED = (*_BUILT_IN, "transformers_modules.", "timm.")
# These have no options that the names and shapes of their parameters do not show.
_EVIDENT = (torch.nn.utils.parametrize.ParametrizationList, torch.nn.utils.parametrizations._WeightNorm)
BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {
    "_compiled_call",
    "_compiled_call_impl",
    "_hf_hook",
    "_is_hf_initialized",
    "_old_forward",
    "_weight_conversions",
    "hf_quantizer",
    "prepare_inputs_for_generation",  # PEFT sets it during each call
    "rope_deltas",  # left by a call with images, for that call's later steps
}
# Entries of a PEFT configuration that say where an adapter came from, or whether it is being trained.
_PROVENANCE = frozenset({"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"})
_WEIGHTLESS = (
    transformers.Cache,
    transformers.GenerationConfig,
    transformers.PretrainedConfig,
    transformers.PreTrainedTokenizerBase,
    logging.Logger,
    torch.Event,
    torch.Stream,
    torch.utils.hooks.RemovableHandle,
    type(threading.Lock()),
    type(threading.RLock()),
    types.ModuleType,
    types.NoneType,
    weakref.ref,
)
Scalar = bool | int | float | str | enum.Enum | torch.dtype | torch.device
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_DATA = torch.Tensor | torch.ScriptObject | np.ndarray


@dataclass
class Attributes:
    """The attributes that were found, by their path from the model. An ordinary model has none."""

    tensors: dict[str, Any] = field(default_factory=dict)  # including packed parameters and numpy arrays
    options: dict[str, Any] = field(default_factory=dict)  # such as an adapter's scaling
    custom_code: bool = False  # whether any module's class comes from neither torch nor transformers


def find(model: Any) -> Attributes:
    """Return the tensors that any module holds, and the options of modules that the configuration does not describe."""
    found, modules = Attributes(), dict(model.named_modules())
    known = {id(module): f"module {path}" for path, module in modules.items()}
    known |= {id(value): f"weight {path}" for path, value in (*model.named_parameters(), *model.named_buffers())}
    for path, module in modules.items():
        if (kind := class_of(module)).__module__.startswith("torch._dynamo."):  # the wrapper of `torch.compile`
            continue
        found.custom_code |= not kind.__module__.startswith(_BUILT_IN)
        if not (configured := is_configured(module, model)):
            found.options[f"{path}.__class__"] = kind.__qualname__
        # An adapter that is added to a model in evaluation mode starts in training mode.
        if module.training and not model.training and isinstance(module, torch.nn.Dropout) and module.p:
            found.options[f"{path}.p"] = module.p
        for name, value in _own(module):
            counts = not configured or name in ("peft_config", "_hf_hook")
            if value is None or (not counts and isinstance(value, Scalar)):
                continue
            leaves = dict(_leaves(f"{path}.{name}", value, known, {}))
            tensors = {place: leaf for place, leaf in leaves.items() if isinstance(leaf, _DATA)}
            found.tensors |= tensors
            if counts or tensors:
                found.options |= {place: leaf for place, leaf in leaves.items() if place not in tensors}
    return found


def class_of(module: torch.nn.Module) -> type:
    """Return the module's class, from before any parametrization."""
    return type(module).__bases__[0] if "parametrizations" in module._modules else type(module)


def is_configured(module: torch.nn.Module, model: Any) -> bool:
    """Say whether the module's class belongs to torch, to transformers or to the architecture of `model`."""
    # An architecture that is not part of transformers has its layers beside its configuration class.
    home, kind = type(model.config).__module__.partition(".")[0], class_of(module)
    configured = f"{kind.__module__}.".startswith((*_CONFIGURED, f"{home}.")) or kind in _EVIDENT
    return configured or isinstance(module, transformers.PreTrainedModel)


def is_replaced_method(module: torch.nn.Module, name: str) -> bool:
    """Say whether the module's own attribute `name` stands in for a method, as accelerate's `forward` does."""
    return callable(vars(module)[name]) and isinstance(getattr(type(module), name, None), types.FunctionType)


def scalars(value: Any, known: dict[int, str]) -> list[tuple[str, Any]]:
    """Return the numbers and names inside `value`, by path. `known` names objects that are not to be entered."""
    return [(path, leaf) for path, leaf in _leaves("", value, known, {}) if isinstance(leaf, Scalar)]


def _own(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name in sorted(vars(module).keys() - BOOKKEEPING):
        if is_replaced_method(module, name):
            continue
        value = vars(module)[name]
        # PEFT names one active adapter by a string at first, and by a list after a switch.
        yield name, [value] if name in ("active_adapter", "_active_adapter") and isinstance(value, str) else value
    # accelerate's own hooks only move tensors.
    if hooks := [hook for hook in offload.hooks(module) if type(hook).__module__ != "accelerate.hooks"]:
        yield "_hf_hook", hooks


def _leaves(path: str, value: Any, known: dict[int, str], seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of everything inside `value`.

    A value that is covered elsewhere is replaced by its name. Those are the modules and weights in `known`, and the
    objects in `seen`, which this walk has already entered.
    """
    if isinstance(value, _WEIGHTLESS):
        return
    if id(value) in known:
        yield path, known[id(value)]
    elif id(value) in seen:
        yield path, f"object {seen[id(value)][0]}"
    elif isinstance(value, _OPERATORS):
        yield path, str(value)
    elif isinstance(value, _CODE):
        yield path, code.name(value)
        if captured := code.captured(value):
            seen[id(value)] = path, value
            yield from (pair for pair in _leaves(path, captured, known, seen) if isinstance(pair[1], Scalar | _DATA))
    elif isinstance(value, Scalar | _DATA) or (members := _members(value)) is None:
        yield path, value
    else:
        if not isinstance(value, tuple):  # whether equal tuples are one object is up to Python
            seen[id(value)] = path, value
        for step, member in members:
            yield from _leaves(path + step, member, known, seen)


def _members(value: Any) -> list[tuple[str, Any]] | None:
    """Return the members of a container or a Python object, or None if they cannot be listed."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", member) for key, member in value.items()]
    if isinstance(value, list | tuple | deque | set | frozenset):
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [(f"[{place}]", member) for place, member in enumerate(ordered)]
    if isinstance(value, functools.partial):
        attributes = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, torch.nn.Module):
        attributes = {**value._parameters, **value._buffers, **value._modules, **dict(_own(value))}
    else:
        slots = [name for kind in type(value).__mro__ for name, slot in vars(kind).items() if _is_slot(kind, slot)]
        attributes = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
        if not attributes:
            return None
    ignored = _PROVENANCE if "peft_type" in attributes else ()
    return [
        (".__class__", type(value)),
        *((f".{name}", held) for name, held in attributes.items() if name not in ignored),
    ]


def _is_slot(kind: type, member: Any) -> bool:
    return "__slots__" in vars(kind) and isinstance(member, types.MemberDescriptorType)
