"""Wraps the methods that start FastDeploy's engines, so that a failed start always ends the launch with its reason."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvconnector_fastdeploy import startup, supervisor
from kvconnector_fastdeploy.processes import kill_trees
from kvconnector_fastdeploy.server import Server

ASYNC_MODULE = "fastdeploy.engine.async_llm"
_STARTS = (
    ("fastdeploy.engine.engine", "LLMEngine", "start"),
    ("fastdeploy.engine.expert_service", "ExpertService", "start"),
    ("fastdeploy.engine.common_engine", "EngineService", "start_worker_service"),
)


def guard() -> None:
    """Wrap the engines that are imported. Call this as an engine is built: plugins run before these classes exist."""
    for module, engine, method in _STARTS:
        if module in sys.modules:
            _wrap(sys.modules[module], engine, method)


def guard_async(module: ModuleType) -> None:
    """Wrap the call that forks the engine's process under FD_ENABLE_ASYNC_LLM."""
    _wrap(module, "EngineServiceClient", "_start_engine_process")


def _wrap(module: ModuleType, engine: str, method: str) -> None:
    original: Callable[..., Any] | None = getattr(getattr(module, engine, None), method, None)
    if original is None or hasattr(original, "_kvconnector"):
        return

    @functools.wraps(original)
    def start(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not Server.from_config(self.cfg):
            return original(self, *arguments, **keywords)
        with supervisor.listening(), supervisor.reporting(), startup.watching(module):
            try:
                result = original(self, *arguments, **keywords)
                startup.check()  # for a dead worker FastDeploy returns False, which `LLM` ignores
            except Exception:
                # At exit, FastDeploy waits for the other data-parallel ranks, which never end.
                kill_trees([rank.pid for rank in getattr(self, "dp_processed", ()) if rank.is_alive()])
                raise
        return result

    vars(start)["_kvconnector"] = True
    setattr(getattr(module, engine), method, start)
