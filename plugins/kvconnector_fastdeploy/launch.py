"""Reads how a transfer process was launched, for the facts that FastDeploy's keys leave out, such as the model.

They come from the process's command line or, failing that, from the FD_KVC_* variables.
"""

import argparse
import importlib
import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic_settings import SettingsConfigDict

import kvconnector as kvc
from kvconnector.settings import EnvSettings
from kvconnector_fastdeploy.layout import RankLayout
from kvconnector_fastdeploy.server import NO_ROUTING_REPLAY, Server, quantization_name

logger = logging.getLogger("kvconnector")

_ASKED = {
    "model_path": "the folder that the model is loaded from",
    "quantization": "the server's --quantization, or to none",
    "cache_dtype": "the cache's dtype, such as bfloat16 or block_wise_fp8",
    "tp_size": "the tensor-parallel size",
    "block_size": "the tokens in a block",
    "max_model_len": "the server's --max-model-len",
}
_OPTIONS = (
    "cache_dtype",
    "default_dtype",
    "key_cache_shape",
    "kvcache_storage_backend",
    "local_data_parallel_id",
    "max_model_len",
    "model_path",
    "mp_num",
    "num_layers",
    "routing_replay_config",
    "speculative_config",
    "splitwise_role",
    "value_cache_shape",
)
_DEFAULT_DTYPE = "bfloat16"  # the transfer process's own default for --default_dtype


class Facts(EnvSettings):
    """The FD_KVC_* variables."""

    model_config = SettingsConfigDict(env_prefix="FD_KVC_", protected_namespaces=())

    model_path: str | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    tp_size: int | None = Field(default=None, ge=1)
    block_size: int | None = Field(default=None, ge=1)
    max_model_len: int | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class Launch:
    """How this transfer process was started. The command line overrides the variables, because FastDeploy uses it."""

    _facts: Facts
    _options: argparse.Namespace
    server: Server | None
    """The server's options, if a server started this process."""

    @classmethod
    def read(cls) -> "Launch":
        """Read this process's launch. Raises `ConfigError` if its blocks cannot be stored."""
        options, server = _command_line(), Server.published()
        if json.loads(options.routing_replay_config or "{}").get("enable_routing_replay"):
            raise kvc.ConfigError(NO_ROUTING_REPLAY)
        key_shape = _block_shape(options.key_cache_shape)
        if key_shape != _block_shape(options.value_cache_shape):
            raise kvc.ConfigError("FastDeploy's storage calls need K and V of one shape, which this model lacks")
        facts = Facts.load(
            model_path=options.model_path,
            cache_dtype=options.cache_dtype,
            tp_size=options.mp_num,
            block_size=key_shape[1] if len(key_shape) == 3 else None,
            max_model_len=options.max_model_len,
        )
        # If the variable means the same as the server's value, its spelling is kept, because the keys of stored blocks
        # contain it.
        if server and (facts.quantization is None or quantization_name(facts.quantization) != server.quantization):
            if facts.quantization is not None:
                logger.warning(
                    "FD_KVC_QUANTIZATION is ignored, as the server's quantization is %s: unset it", server.quantization
                )
            facts = facts.model_copy(update={"quantization": server.quantization})
        return cls(facts, options, server)

    def require(self, *names: str) -> None:
        """Raise one `ConfigError` that asks for every unknown fact, among the basic ones and `names`."""
        missing = [name for name in ("model_path", "quantization", "cache_dtype", *names) if self[name] is None]
        if missing:
            asked = "; ".join(f"FD_KVC_{name.upper()} to {_ASKED[name]}" for name in missing)
            raise kvc.ConfigError(f"FastDeploy does not tell kvconnector all that a key must name. Set {asked}")

    def __getitem__(self, name: str) -> Any:
        return getattr(self._facts, name)

    @property
    def folder(self) -> Path:
        folder = Path(self["model_path"]).expanduser()
        if not folder.is_dir():
            raise kvc.ConfigError(f"the model path {str(folder)!r} is not a folder: give FastDeploy a local model")
        return folder

    @property
    def draft(self) -> dict[str, Any]:
        """The options of speculative decoding."""
        return dict(json.loads(self._options.speculative_config or "{}"))

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """The blocks, heads, tokens and width of one layer's K, or () if the command line lacks them."""
        return tuple(map(int, self._options.key_cache_shape.split(","))) if self._options.key_cache_shape else ()

    @property
    def layers(self) -> int | None:
        """The model's layers without those of a draft model, or None if the command line lacks them."""
        return int(self._options.num_layers) if self._options.num_layers else None

    @property
    def compute_dtype(self) -> str:
        """The dtype that the model computes in, which is also that of its fp8 scales."""
        return self._options.default_dtype or _DEFAULT_DTYPE

    def layout(self, group: str, block_size: int, rank: int, ranks: int) -> RankLayout:
        """Return the layout of the blocks of `rank`, out of `ranks`, in the cache group `group`."""
        shape = _block_shape(self._options.key_cache_shape)
        variant = json.dumps({"engine": "fastdeploy", "shape": shape, "compute": self._options.default_dtype})
        return RankLayout(block_size, self["cache_dtype"], variant, group, f"rank {rank} of {ranks}")

    def connect(
        self,
        model: kvc.ModelIdentity,
        cache: kvc.PagedCache,
        replaced: str,
        rank: int,
        role: str | None = None,
        dp_id: Any = None,
    ) -> kvc.Connector:
        """Return a connector for `model` and `cache`, and log that it replaces FastDeploy's class `replaced`."""
        connector = kvc.connect(
            model,
            cache,
            rank=rank,
            engine={"name": "fastdeploy", "rank": rank} if replaced == "MooncakeStore" else None,
            role=role or self._options.splitwise_role,
            dp_id=self._options.local_data_parallel_id if dp_id is None else dp_id,
            # A blank overrides KVC_LOCK_FILE with none: the engine holds that lock while it waits for this process.
            lock_file=" ",
        )
        logger.info(
            "kvconnector is serving as FastDeploy's %s for %s, on the backend %s",
            replaced,
            cache.layout.shard,
            connector.settings.backend,
        )
        return connector


def set_scale_dtype() -> None:
    """In a transfer process with fp8 blocks, set Paddle's default dtype before FastDeploy reads it.

    FastDeploy sizes its slots for scales by that dtype, and only then sets it to the model's. Left at float32, each
    slot would hold the scales of two blocks.
    """
    options = _command_line()
    if options.kvcache_storage_backend and options.key_cache_shape and options.cache_dtype == "block_wise_fp8":
        importlib.import_module("paddle").set_default_dtype(options.default_dtype or _DEFAULT_DTYPE)


def _command_line() -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _OPTIONS:
        parser.add_argument(f"--{name}", nargs="?")
    return parser.parse_known_args(sys.argv[1:])[0]


def _block_shape(cache_shape: str | None) -> list[str]:
    return [length.strip() for length in (cache_shape or "").split(",")[1:]]
