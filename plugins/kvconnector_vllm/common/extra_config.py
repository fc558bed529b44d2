"""Turns `kv_connector_extra_config` into settings. It may have been written for vLLM's own MooncakeStoreConnector."""

import difflib
import math
import os
from typing import Any

from vllm.logger import init_logger

from kvconnector.backend import printable
from kvconnector.settings import Settings

logger = init_logger("vllm.kvconnector")

UNTRACED: dict[str, Any] = {"trace_file": os.devnull}  # for every connector, since the scheduler records requests
FOR_BACKENDS = ("preferred_segment", "replica_num", "with_soft_pin", "with_hard_pin")
TRANSLATED = (
    "cache_prefix",
    "enable_lookup",
    "save_decode_cache",
    "store_tp_size",
    "enable_store_tp_lcm",
    "prefill_tp_sizes",
)
# The connector's other keys, each with the value that asks for what kvconnector does anyway.
UNUSED = {
    "load_async": True,
    "lookup_async": True,
    "lookup_rpc_port": None,
    "custom_mem_pool": None,
    "enable_group_semantics": False,
    "enable_cross_layers_blocks": False,
}


def settings_of(config: Any, *, is_worker: bool, is_nested: bool) -> dict[str, Any]:
    """Return the keyword arguments of `kvconnector.connect` for the scheduler or a worker of the engine `config`."""
    extra, parallel = _extra(config), config.parallel_config
    settings = given_settings(config)
    given = Settings.load(**settings)
    if is_nested or config.ec_transfer_config:  # MOONCAKE_CONFIG_PATH may then be for the other connector
        settings["backend"] = given.backend
    if prefix := str(extra.get("cache_prefix", "")):
        settings["namespace"] = f"{given.namespace}/{prefix}"
    if extra.get("save_decode_cache") is not None:
        settings.setdefault("cache_output", bool(extra["save_decode_cache"]))
    unused = [key for key in extra if _is_unused(key, extra[key])]
    if (size := _store_tp_size(extra)) and _can_share(config, size):
        settings.setdefault("shared_tp_size", size)
    elif asked := [key for key in ("enable_store_tp_lcm", "store_tp_size") if extra.get(key)]:
        unused.append(f"{asked[0]} (this engine's KV cannot be cut to that size)")
    if unused and not is_worker:
        logger.warning_once(
            "These parts of kv_connector_extra_config have no effect in kvconnector, so remove them: %s",
            printable(", ".join(unused)),
        )
    engine = {
        "name": "vllm",
        "rank": parallel.rank % parallel.tensor_parallel_size if is_worker else None,
        "ranks": parallel.tensor_parallel_size * parallel.pipeline_parallel_size,
        "extra_config": {key: extra[key] for key in FOR_BACKENDS if key in extra},
    }
    return settings | {"engine": engine}


def given_settings(config: Any) -> dict[str, Any]:
    """Return the entries of `kv_connector_extra_config` that are kvconnector's own settings."""
    return {key: value for key, value in _extra(config).items() if _is_meant_for_us(key)}


def looks_up(config: Any) -> bool:
    return bool(_extra(config).get("enable_lookup", True))


def saves(config: Any) -> bool:
    return bool(config.kv_transfer_config.is_kv_producer or _extra(config).get("save_decode_cache"))


def _extra(config: Any) -> dict[str, Any]:
    return dict(config.kv_transfer_config.kv_connector_extra_config)


def _is_meant_for_us(key: str) -> bool:
    """A near miss counts, so that it is refused: a mistyped `namespace` must not put two tenants in one."""
    if key in (*FOR_BACKENDS, *TRANSLATED, *UNUSED):
        return False
    return bool(difflib.get_close_matches(key.lower().removeprefix("kvc_"), list(Settings.model_fields), 1, 0.75))


def _is_unused(key: str, value: object) -> bool:
    if key in UNUSED:
        return value is not None and str(value).lower() != str(UNUSED[key]).lower()
    return key not in (*FOR_BACKENDS, *TRANSLATED) and not _is_meant_for_us(key)


def _can_share(config: Any, size: int) -> bool:
    """Where this is false, vLLM's connector stores each rank's KV as it is, and KVC_SHARED_TP_SIZE is refused."""
    model, parallel = config.model_config, config.parallel_config
    is_by_head = not (model.is_hybrid or model.is_attention_free) and parallel.decode_context_parallel_size == 1
    return is_by_head and not size % parallel.tensor_parallel_size


def _store_tp_size(extra: dict[str, Any]) -> int | None:
    sizes = extra.get("prefill_tp_sizes") if extra.get("enable_store_tp_lcm") is True else [extra.get("store_tp_size")]
    is_valid = isinstance(sizes, list) and sizes and all(type(size) is int and size > 0 for size in sizes)
    return math.lcm(*sizes or ()) if is_valid else None
