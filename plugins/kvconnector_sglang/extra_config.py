"""Turns --hicache-storage-backend-extra-config into settings. It may have been written for SGLang's own Mooncake."""

from typing import Any

from kvconnector.settings import Settings

_FOR_THE_PLUGIN = ("backend_name", "module_path", "class_name", "interface_v1", "extra_backend_tag")


def settings_of(config: Any) -> dict[str, Any]:
    """Return keyword arguments of `kvconnector.connect` for the rank that `config`, a storage config, describes."""
    extra = config.extra_config or {}
    engine = {
        "name": "sglang",
        "rank": config.tp_rank,
        "ranks": config.tp_size * config.pp_size,
        "worker": f"rank_{config.dp_rank}_{config.tp_rank}_{config.pp_rank}_{config.attn_cp_rank}",
        "extra_config": {key: value for key, value in extra.items() if key not in _FOR_THE_PLUGIN},
    }
    tag = extra.get("extra_backend_tag")
    return {"engine": engine, "namespace": None if tag is None else f"{Settings.load().namespace}/{tag}"}
