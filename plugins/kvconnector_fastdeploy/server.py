"""Reads the server's options that matter to storage, and passes them to its transfer processes.

FastDeploy itself does not pass them on.
"""

import argparse
import json
import os
import sys
from dataclasses import asdict, dataclass
from typing import Any

NO_ROUTING_REPLAY = (
    "kvconnector does not store the routing rows of a block, so a hit would replay another request's: "
    "turn off enable_routing_replay, or leave out --kvcache-storage-backend"
)
_OURS = ("attention_store", "mooncake")
_VARIABLE = "_KVCONNECTOR_FASTDEPLOY_SERVER"
_VALUES = ("config", "kvcache-storage-backend", "load-choices", "model", "quantization", "routing-replay-config")


@dataclass(frozen=True)
class Server:
    """The options of a server that uses one of the two storage backends that kvconnector replaces."""

    backend: str
    model: str
    quantization: str
    loader: str
    has_dynamic_weights: bool
    replays_routing: bool
    sparse_attention: dict[str, Any] | None = None

    @classmethod
    def from_config(cls, config: Any) -> "Server | None":
        """Read FastDeploy's final `config`, which has every option. Returns None for another storage backend."""
        if (backend := config.cache_config.kvcache_storage_backend) not in _OURS:
            return None
        load, replay = config.load_config, config.routing_replay_config
        is_sparse = os.environ.get("FD_ATTENTION_BACKEND") == "PLAS_ATTN"
        return cls(
            backend,
            config.model_config.model,
            quantization_name(config.model_config.quantization),
            getattr(load.load_choices, "value", load.load_choices),
            bool(load.dynamic_load_weight),
            bool(replay and replay.enable_routing_replay),
            vars(config.plas_attention_config) if is_sparse else None,
        )

    @classmethod
    def from_command_line(cls) -> "Server | None":
        """Read the flags of a server that is starting. Returns None in any other process, and with `--config`."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name in _VALUES:
            parser.add_argument(f"--{name}", nargs="?")
        parser.add_argument("--dynamic-load-weight", nargs="?", const=True)
        flags = parser.parse_known_args(sys.argv[1:])[0]
        if flags.kvcache_storage_backend not in _OURS or not flags.model or flags.config:
            return None
        replay = _parsed(flags.routing_replay_config)
        return cls(
            flags.kvcache_storage_backend,
            flags.model,
            quantization_name(flags.quantization),
            flags.load_choices or "default_v1",
            bool(flags.dynamic_load_weight),
            isinstance(replay, dict) and bool(replay.get("enable_routing_replay")),
        )

    @classmethod
    def published(cls) -> "Server | None":
        """Return the options of the server that started this process, or None if no server did."""
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def publish(self) -> None:
        """Put these options in the environment, for the processes that are started from now on."""
        os.environ[_VARIABLE] = json.dumps(asdict(self))


def quantization_name(given: Any) -> str:
    """Return one canonical text for a quantization, whether it was `given` as a name, as JSON or as a dict."""
    value = _parsed(given)
    if isinstance(value, dict) and value.keys() == {"quantization"}:
        value = value["quantization"]
    if not value or value == "None":
        return "none"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value
