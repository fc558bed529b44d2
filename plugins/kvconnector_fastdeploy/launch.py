"""What FastDeploy's keys leave out, read from the transfer process's command line or else from FD_KVC_* variables."""

import argparse
import hashlib
import json
import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic_settings import SettingsConfigDict

import kvconnector as kvc
from kvconnector.settings import EnvSettings
from kvconnector_fastdeploy.form import Form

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
    "local_data_parallel_id",
    "max_model_len",
    "model_path",
    "mp_num",
    "speculative_config",
    "splitwise_role",
    "value_cache_shape",
)
_DRAFT_OPTIONS = ("method", "quantization")


class _Facts(EnvSettings):
    model_config = SettingsConfigDict(env_prefix="FD_KVC_", protected_namespaces=())

    model_path: str | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    tp_size: int | None = Field(default=None, ge=1)
    block_size: int | None = Field(default=None, ge=1)
    max_model_len: int | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class Launch:
    """How this transfer process was started. The command line beats the variables, since it is what runs."""

    _facts: _Facts
    _options: argparse.Namespace

    @classmethod
    def read(cls) -> "Launch":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name in _OPTIONS:
            parser.add_argument(f"--{name}", nargs="?")
        options = parser.parse_known_args(sys.argv[1:])[0]
        key_shape = _block_shape(options.key_cache_shape)
        if key_shape != _block_shape(options.value_cache_shape):
            raise kvc.ConfigError("FastDeploy's storage calls need K and V of one shape, which this model lacks")
        facts = _Facts.load(
            model_path=options.model_path,
            cache_dtype=options.cache_dtype,
            tp_size=options.mp_num,
            block_size=key_shape[1] if len(key_shape) == 3 else None,
            max_model_len=options.max_model_len,
        )
        return cls(facts, options)

    def require(self, *names: str) -> None:
        """Ask for all that is unknown in one message."""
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

    def form(self, group: str, block_size: int, rank: int, ranks: int) -> Form:
        """Describe the blocks of one rank."""
        shape = _block_shape(self._options.key_cache_shape)
        variant = json.dumps({"engine": "fastdeploy", "shape": shape, "compute": self._options.default_dtype})
        return Form(block_size, self["cache_dtype"], variant, group, f"rank {rank} of {ranks}")

    def model(self, **more: str | None) -> kvc.ModelIdentity:
        """Identify the model by content, together with its quantization, its draft model and `more`."""
        target = kvc.ModelIdentity.from_pretrained(self.folder)
        facts: dict[str, Any] = {"config": target.config, "quantization": self["quantization"], **more}
        draft = json.loads(self._options.speculative_config or "{}")
        facts["draft"] = [draft.get(name) for name in _DRAFT_OPTIONS]
        if draft.get("num_extra_cache_layer") and draft.get("model"):  # its layers are stored in the same blocks
            extra = kvc.ModelIdentity.from_pretrained(draft["model"])
            facts["draft"] += [extra.weights, extra.config]
        # Statically quantized KV means nothing without the scales that it was made with.
        for scales in sorted(self.folder.glob("*scale*.json")):
            facts[scales.name] = hashlib.sha256(scales.read_bytes()).hexdigest()
        return replace(target, config=json.dumps(facts, sort_keys=True))

    def connect(
        self,
        model: kvc.ModelIdentity,
        cache: kvc.PagedCache,
        replaced: str,
        rank: int,
        role: str | None = None,
        dp_id: Any = None,
    ) -> kvc.Connector:
        """Open the store, and say that it stands in for `replaced`."""
        connector = kvc.connect(
            model,
            cache,
            rank=rank,
            role=role or self._options.splitwise_role,
            dp_id=self._options.local_data_parallel_id if dp_id is None else dp_id,
            # Blank means none, whatever KVC_LOCK_FILE says: the engine holds its KV lock while it waits for us.
            lock_file=" ",
        )
        # A warning, since nothing in FastDeploy sets up a handler that would show less.
        logger.warning(
            "kvconnector is serving as FastDeploy's %s for %s, on the backend %s",
            replaced,
            cache.layout.shard,
            connector.settings.backend,
        )
        return connector


def _block_shape(cache_shape: str | None) -> list[str]:
    return [length.strip() for length in (cache_shape or "").split(",")[1:]]
