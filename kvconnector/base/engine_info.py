"""What an engine plugin tells the backends about its engine, so that they can read that engine's own settings."""

import importlib.util
import json
import os
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

# The variables that point each engine's own connector at a Mooncake Store.
_MOONCAKE_VARIABLES = {
    "vllm": ("MOONCAKE_CONFIG_PATH",),
    "sglang": ("SGLANG_HICACHE_MOONCAKE_CONFIG_PATH", "MOONCAKE_MASTER", "MOONCAKE_CLIENT"),
    "fastdeploy": ("MOONCAKE_CONFIG_PATH", "MOONCAKE_MASTER_SERVER_ADDR"),
}
_MOONCAKE_KEYS = {"master_server_address", "client_server_address"}


class EngineInfo(BaseModel):
    """The value of KVC_ENGINE: which engine this process belongs to, and its place there."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Literal["vllm", "sglang", "fastdeploy"]
    rank: int | None = Field(default=0, ge=0)
    """The tensor-parallel rank, or None in a scheduler."""
    ranks: int = Field(default=1, ge=1)
    """The tensor-parallel size times the pipeline-parallel size."""
    worker: str = Field(default="", pattern=r"^\w*$")
    """A name that no other worker of this engine has, and that is the same after a restart."""
    extra_config: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The part of the engine's extra config that is left for backends."""

    def __str__(self) -> str:
        return self.name


def parse_engine(value: object) -> object:
    """Turn an engine's name, or a JSON object with the fields of `EngineInfo`, into those fields."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.startswith("{") else {"name": value.lower()}
    except (ValueError, RecursionError):
        raise ValueError('use vllm, sglang, fastdeploy, or JSON such as {"name": "sglang", "ranks": 8}') from None


def has_mooncake(engine: EngineInfo) -> bool:
    """Return whether Mooncake is installed, and the engine's own connector for it is set up."""
    in_variables = any(os.environ.get(name, "").strip() for name in _MOONCAKE_VARIABLES[engine.name])
    in_extra_config = any(engine.extra_config.get(key) for key in _MOONCAKE_KEYS)
    return (in_variables or in_extra_config) and importlib.util.find_spec("mooncake") is not None
