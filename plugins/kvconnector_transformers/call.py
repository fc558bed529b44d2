"""Reads the arguments of one `generate` call, to see whether its KV depends on the prompt's tokens alone."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch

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
_UNSUPPORTED_OPTIONS = ("cache_implementation", "output_attentions", "output_hidden_states", "token_healing")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


class Uncacheable(Exception):
    """The call must run without the store. The message says why."""


@dataclass(frozen=True)
class Call:
    mask: torch.Tensor
    padding: list[int]  # tokens before each row's prompt
    copies: int  # of each row, for beams or several answers
    beams: bool


def read(model: Any, input_ids: Any, arguments: dict[str, Any]) -> Call:
    """Describe the call, or raise `Uncacheable`."""
    config = copy.deepcopy(arguments.get("generation_config") or model.generation_config)
    for name, value in vars(model.generation_config).items():
        if getattr(config, name, None) is None:
            setattr(config, name, value)
    for name, value in arguments.items():
        if name in _HARMLESS or value is None:
            continue
        if not hasattr(config, name) and name not in _UNSUPPORTED_OPTIONS:
            raise Uncacheable(f"it passes {name}")
        setattr(config, name, value)
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(config, name, None):
            raise Uncacheable(f"it sets {name}")
    if config.use_cache is False:
        raise Uncacheable("it sets use_cache=False")
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise Uncacheable(f"it uses {mode}")
    if model.training or torch.is_autocast_enabled(model.device.type):
        raise Uncacheable("it runs in training mode or under autocast")
    if _has_hooks(model):
        raise Uncacheable("the model has forward hooks, which may change its KV")
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise Uncacheable("it has no batch of token ids")
    mask = arguments.get("attention_mask")
    mask = _implied_mask(input_ids, config) if mask is None else mask
    beams = config.num_beams or 1
    return Call(mask, _padding(model, input_ids, mask), max(beams, config.num_return_sequences or 1), beams > 1)


def _has_hooks(model: Any) -> bool:
    """Say whether anybody but transformers itself has hooked into the forward pass."""
    tables = [torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks]
    tables += [table for module in model.modules() for table in (module._forward_hooks, module._forward_pre_hooks)]
    origins = (
        str(getattr(getattr(hook, "func", hook), "__module__", "")) for table in tables for hook in table.values()
    )
    return not all(origin.startswith("transformers.") for origin in origins)


def _implied_mask(input_ids: torch.Tensor, config: Any) -> torch.Tensor:
    pad, ends = config.pad_token_id, config.eos_token_id
    if pad is not None and pad not in torch.as_tensor([] if ends is None else ends).view(-1) and pad in input_ids:
        raise Uncacheable("it has padding but no attention_mask")
    return torch.ones_like(input_ids)


def _padding(model: Any, input_ids: torch.Tensor, mask: torch.Tensor) -> list[int]:
    if mask.shape != input_ids.shape:
        raise Uncacheable("its attention_mask has another shape than its tokens")
    padding = (mask == 0).sum(1)
    if not torch.equal(mask != 0, torch.arange(mask.shape[1], device=mask.device) >= padding[:, None]):
        raise Uncacheable("its attention_mask hides more than padding on the left")
    if padding.any() and "position_ids" not in inspect.signature(model.forward).parameters:
        raise Uncacheable("it has padding, which shifts this model's positions")
    return list(padding.tolist())
