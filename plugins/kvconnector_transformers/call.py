"""Inspects the arguments of a `generate` call, to decide whether its KV depends only on the prompt's tokens."""

import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from kvconnector_transformers import support
from kvconnector_transformers.weights import code

_HARMLESS = frozenset(
    {
        "attention_mask",
        "generation_config",
        "logits_processor",
        "prefix_allowed_tokens_fn",
        "stopping_criteria",
        "streamer",
        "synced_gpus",
        "tokenizer",
    }
)
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # processors return these, all zero, for text alone
_UNSUPPORTED_OPTIONS = ("output_attentions", "output_hidden_states", "token_healing")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


class Uncacheable(Exception):
    """The call must run without the store. The message says why."""


@dataclass(frozen=True)
class Call:
    """A `generate` call that can use the store. A column is a token position in the padded batch."""

    input_ids: torch.Tensor
    mask: torch.Tensor
    padding: list[int]  # the padding tokens before each row's prompt
    copies: int  # how often each row is repeated, for beams or several answers
    beams: bool
    longest: int  # the most columns that the call can reach
    zeros: list[str]  # the names of further inputs that are zero for every token
    overrides: dict[str, Any]  # options to replace, because transformers refuses them together with a cache


def by_name(model: Any, generation_config: Any, later: tuple[Any, ...], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return all the arguments of `generate` except the first as keywords, by the names in the model's signature.

    `later` is the positional arguments after `generation_config`. Raises `TypeError` as Python would for a bad call.
    """
    if not later and (generation_config is None or isinstance(generation_config, GenerationConfig)):
        return arguments if generation_config is None else arguments | {"generation_config": generation_config}
    own = _positional(support.unwrapped(model).generate)[1:]
    names = own or _positional(GenerationMixin.generate)[2:]
    if len(later) >= len(names):
        raise TypeError(f"generate() takes at most {len(names) + 1} positional arguments")
    named = dict(zip(names, (generation_config, *later), strict=False))
    if repeated := named.keys() & arguments.keys():
        raise TypeError(f"generate() got multiple values for argument {min(repeated)!r}")
    return arguments | named


def _positional(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def read(model: Any, input_ids: Any, arguments: dict[str, Any]) -> Call:
    """Return the `Call` for `input_ids` and the keyword `arguments`.

    Raises `Uncacheable` if it cannot use the store.
    """
    config = copy.deepcopy(arguments.get("generation_config") or model.generation_config)
    for name, value in vars(model.generation_config).items():
        if getattr(config, name, None) is None:
            setattr(config, name, value)
    zeros = [name for name in _TOKEN_TYPES if _is_all_zero(arguments.get(name), input_ids)]
    for name, value in arguments.items():
        if name in _HARMLESS or name in zeros or (value is None and name != "cache_implementation"):
            continue
        if not hasattr(config, name) and name not in _UNSUPPORTED_OPTIONS:
            raise Uncacheable(f"it passes {name}")
        setattr(config, name, value)
    # transformers drops "hybrid", which Gemma's checkpoints ask for, and "dynamic" is what it does anyway.
    if config.cache_implementation not in (None, "hybrid", "dynamic"):
        raise Uncacheable("it sets cache_implementation")
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(config, name, None):
            raise Uncacheable(f"it sets {name}")
    if config.use_cache is False:
        raise Uncacheable("it sets use_cache=False")
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise Uncacheable(f"it uses {mode}")
    if model.training or _under_autocast(model):
        raise Uncacheable("it runs in training mode or under autocast")
    if has_hooks(model):
        raise Uncacheable("the model has forward hooks or a replaced forward, which may change its KV")
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise Uncacheable("it has no batch of token ids")
    mask = arguments.get("attention_mask")
    mask = _implied_mask(input_ids, config) if mask is None else mask
    beams = config.num_beams or 1
    copies, width = max(beams, config.num_return_sequences or 1), input_ids.shape[1]
    longest = width + config.max_new_tokens if config.max_new_tokens else max(config.max_length or 0, width + 20)
    overrides = {"cache_implementation": None} if config.cache_implementation == "dynamic" else {}
    return Call(input_ids, mask, _padding(input_ids, mask), copies, beams > 1, longest, zeros, overrides)


def _is_all_zero(value: Any, input_ids: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == getattr(input_ids, "shape", None) and not value.any()


def _under_autocast(model: Any) -> bool:
    kinds = {model.device.type}
    if kinds == {"meta"}:  # offloaded weights are brought to whichever device computes
        kinds = {"cpu", "cuda", "xpu", "mps"}
    return any(map(torch.is_autocast_enabled, kinds))


def has_hooks(model: Any) -> bool:
    """Say whether `model` has a forward hook from outside transformers, or a layer whose `forward` was replaced."""
    if any(_is_patch(vars(module).get(name)) for module in model.modules() for name in ("forward", "_old_forward")):
        return True
    tables = [torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks]
    tables += [table for module in model.modules() for table in (module._forward_hooks, module._forward_pre_hooks)]
    origins = (
        str(getattr(getattr(hook, "func", hook), "__module__", "")) for table in tables for hook in table.values()
    )
    return not all(origin.startswith("transformers.") for origin in origins)


def _is_patch(function: Any) -> bool:
    """Say whether an instance's `forward` is unknown code, such as a steering vector's, which no key describes."""
    while isinstance(function, functools.partial):
        function = function.func
    plain, owner = getattr(function, "__func__", function), getattr(function, "__self__", None)
    if function is None or (isinstance(owner, torch.nn.Module) and plain is type(owner).forward):
        return False
    return code.is_foreign(plain)


def _implied_mask(input_ids: torch.Tensor, config: Any) -> torch.Tensor:
    pad, ends = config.pad_token_id, config.eos_token_id
    if pad is not None and pad not in torch.as_tensor([] if ends is None else ends).view(-1) and pad in input_ids:
        raise Uncacheable("it has padding but no attention_mask")
    return torch.ones_like(input_ids)


def _padding(input_ids: torch.Tensor, mask: torch.Tensor) -> list[int]:
    if getattr(mask, "shape", None) != input_ids.shape:
        raise Uncacheable("its attention_mask has another shape than its tokens")
    padding = (mask == 0).sum(1)
    if not torch.equal(mask != 0, torch.arange(mask.shape[1], device=mask.device) >= padding[:, None]):
        raise Uncacheable("its attention_mask hides more than padding on the left")
    if mask.max() > 1:
        raise Uncacheable("its attention_mask has other values than 0 and 1")
    return list(padding.tolist())
