"""Reads from a model's configuration what each of its layers keeps between tokens.

Each family lists its layers in its own way. The message of a `ValueError` continues a sentence about the file.
"""

import enum
import re
from collections.abc import Mapping
from typing import Any

_MOST_LAYERS = 4096
_LARGEST = 1 << 24
_HINTS_AT_STATE = re.compile(
    r"(.*_)?(mamba|ssm|lru|kda|rwkv|lightning)(_.*)?|linear_(attn|conv|key|head|num).*|state_size"
)
_STATE_ONLY_TYPES = re.compile(r"rwkv.*|xlstm|.*mamba2?")


class Kind(enum.Flag):
    """What a layer keeps: KV of every token, KV of the latest tokens, a recurrent state, or several of those."""

    NOTHING = 0
    FULL = enum.auto()
    WINDOW = enum.auto()
    STATE = enum.auto()


_NAMED = {
    Kind.FULL: ("full_attention", "attention", "*"),
    Kind.WINDOW: ("sliding_attention", "chunked_attention"),
    Kind.STATE: ("linear_attention", "mamba", "mamba2", "conv", "recurrent", "M"),
    Kind.FULL | Kind.STATE: ("hybrid",),
    Kind.WINDOW | Kind.STATE: ("hybrid_sliding",),
    Kind.NOTHING: ("mlp", "moe", "-", "E"),
}
_KINDS = {name: kind for kind, names in _NAMED.items() for name in names}


def kinds(config: Mapping[str, Any]) -> list[Kind]:
    """Return the kind of each layer. A layer that reads another's KV keeps nothing."""
    found = _by_name(config) or _by_rule(config, _count(config))
    shared = optional_number(config, "num_kv_shared_layers") or 0
    modes = _list(config, "kv_sharing_modes", len(found)) or [None] * len(found)
    blocks = _list(config, "block_configs", len(found)) or [{}] * len(found)
    return [
        Kind.NOTHING if place >= len(found) - shared or mode == "reuse" or _skips_attention(block) else kind
        for place, (kind, mode, block) in enumerate(zip(found, modes, blocks, strict=True))
    ]


def number(config: Mapping[str, Any], *names: str, least: int = 1) -> int:
    """Return the first of the entries `names` that is set, which must be a whole number of a plausible size."""
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None:
        raise ValueError(f"does not give {names[0]}")
    if type(value := config[name]) is not int or not least <= value <= _LARGEST:
        raise ValueError(f"needs a whole number from {least} to {_LARGEST:,} as {name}")
    return value


def optional_number(config: Mapping[str, Any], *names: str) -> int | None:
    """Return what `number` does, or None if the entries are all unset or 0."""
    given = [name for name in names if config.get(name) not in (None, 0)]
    return number(config, *given) if given else None


def section(config: Any, name: str) -> dict[str, Any]:
    """Return the object that is the entry `name`, or an empty one if that is unset."""
    if not isinstance(config, Mapping) or not isinstance(found := config.get(name) or {}, dict):
        raise ValueError(f"needs a JSON object as {name or 'the entry of layer 0'}")
    return found


def _count(config: Mapping[str, Any]) -> int:
    return _checked(number(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers"))


def _checked(count: int) -> int:
    if count > _MOST_LAYERS:
        raise ValueError(f"has {count:,} layers, which is over the limit of {_MOST_LAYERS:,}")
    return count


def _list(config: Mapping[str, Any], name: str, length: int | None = None) -> list[Any] | None:
    if (value := config.get(name)) is None:
        return None
    if not isinstance(value, list) or length not in (None, _checked(len(value))):
        raise ValueError(f"needs a list as {name}" + (", with one entry for each layer" if length else ""))
    return value


def _by_name(config: Mapping[str, Any]) -> list[Kind]:
    """Return the kinds if the configuration has a name or a letter for each layer, or else an empty list."""
    pattern = config.get("hybrid_override_pattern")
    names = _list(config, "layers_block_type") or _list(config, "layer_types") or _list(config, "mixer_types")
    if cycle := _list(config, "block_types"):
        names = [cycle[place % len(cycle)] for place in range(_count(config))]
    listed = names or (pattern if isinstance(pattern, str) else "")
    for name in listed[: _checked(len(listed))]:
        if not isinstance(name, str) or name not in _KINDS:
            raise ValueError(f"has a layer of the kind {str(name)[:40]!r}, for which no size is known")
    count = optional_number(config, "num_hidden_layers") or len(listed)  # the list may go on with a draft's layers
    if 0 < len(listed) < count:
        raise ValueError(f"lists the kinds of {len(listed)} layers, but has {count:,}")
    return [_KINDS[name] for name in listed[:count]]


def _by_rule(config: Mapping[str, Any], count: int) -> list[Kind]:
    if (attending := _attention_layers(config, count)) is not None:
        return [Kind.FULL if place in attending else Kind.STATE for place in range(count)]
    if config.get("model_type") == "falcon_h1":
        return [Kind.FULL | Kind.STATE] * count
    if _STATE_ONLY_TYPES.fullmatch(str(config.get("model_type"))):
        return [Kind.STATE] * count
    if name := next((name for name in config if config[name] and _HINTS_AT_STATE.fullmatch(name)), None):
        raise ValueError(f"has {name[:40]}, but does not say which layers have attention")
    if pattern := _list(config, "hybrid_layer_pattern", count):
        return [Kind.WINDOW if is_window else Kind.FULL for is_window in pattern]
    if (local := _list(config, "local_layer_ids")) is not None:
        return [Kind.WINDOW if place in local else Kind.FULL for place in range(count)]
    if period := optional_number(config, "sliding_window_pattern"):
        return [Kind.WINDOW if (place + 1) % period else Kind.FULL for place in range(count)]
    return [Kind.FULL] * count


def _attention_layers(config: Mapping[str, Any], count: int) -> list[Any] | None:
    """Return the places of the attention layers, if the others are recurrent."""
    if (from_one := _list(section(config, "linear_attn_config"), "full_attn_layers")) is not None:
        return [place for place in range(count) if place + 1 in from_one]
    for name in ("attn_layer_indices", "full_attn_idxs"):
        if (places := _list(config, name)) is not None:
            return places
    if flags := _list(config, "attn_type_list", count):
        return [place for place, flag in enumerate(flags) if flag == 1]
    if period := optional_number(config, "attn_layer_period"):
        return list(range(number(config, "attn_layer_offset", least=0), count, period))
    if period := optional_number(config, "full_attention_interval"):
        return list(range(period - 1, count, period))
    if period := optional_number(config, "layer_group_size"):
        if count % period:
            raise ValueError("has a last group of layers that is not whole, which models treat in different ways")
        return list(range(period - 1, count, period))
    return None


def _skips_attention(block: Any) -> bool:
    attention = section(block, "attention")
    return bool(attention.get("no_op") or attention.get("replace_with_linear"))
