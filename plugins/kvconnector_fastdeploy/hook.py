"""Replaces FastDeploy's two storage classes with this plugin's, since FastDeploy has no plugin group for storage."""

import inspect
import logging
import os
import sys
from types import ModuleType
from typing import Any

import kvconnector as kvc
from kvconnector_fastdeploy import cache_manager, engines, launch, logs, supervisor
from kvconnector_fastdeploy.imports import on_import
from kvconnector_fastdeploy.keys import KeyStore
from kvconnector_fastdeploy.preflight import check
from kvconnector_fastdeploy.server import Server
from kvconnector_fastdeploy.tokens import TokenStore

logger = logging.getLogger("kvconnector")

_FACTORY = "fastdeploy.cache_manager.transfer_factory"
_MANY_SERVERS = "fastdeploy.entrypoints.openai.multi_api_server"
_BATCH = ("keys", "target_locations", "target_sizes")
# For each method, how many arguments FastDeploy passes by position or, where it passes them by keyword, their names.
_EXPECTED: dict[str, tuple[type, dict[str, int | tuple[str, ...]]]] = {
    "MooncakeStore": (KeyStore, {"register_buffer": 2, "query": 5, "batch_get": _BATCH, "batch_set": _BATCH}),
    "AttentionStore": (TokenStore, {"query": 4, "read": 7, "write": 7, "flush_token_index": 4}),
}


def install() -> None:
    """Do the work of `kvconnector_fastdeploy.register`."""
    if "kvconnector" not in (name.strip() for name in os.environ.get("FD_PLUGINS", "").split(",")):
        return
    if os.environ.get("ENABLE_V1_KVCACHE_MANAGER", "").strip() not in ("", "0"):
        raise kvc.ConfigError(
            "kvconnector works with FastDeploy's default cache manager: unset ENABLE_V1_KVCACHE_MANAGER"
        )
    on_import(logs.MODULE, logs.use_console_logger)
    if server := Server.from_command_line():
        with supervisor.reporting():
            check(server)
        server.publish()
    if _MANY_SERVERS in sys.orig_argv:
        supervisor.listen()
    launch.set_scale_dtype()
    on_import(_FACTORY, _replace_classes)
    on_import(cache_manager.MODULE, cache_manager.guard)
    on_import(engines.ASYNC_MODULE, engines.guard_async)


def _replace_classes(factory: ModuleType) -> None:
    pending = {name: ours for name, (ours, _) in _EXPECTED.items() if getattr(factory, name, None) is not ours}
    for name in pending:
        if problem := _difference(getattr(factory, name, None), name):
            raise kvc.ConfigError(
                f"kvconnector does not support this FastDeploy, in which {problem}: "
                "use a supported version, or take kvconnector out of FD_PLUGINS"
            )
    for name, ours in pending.items():
        setattr(factory, name, ours)
        logger.debug("kvconnector has replaced FastDeploy's %s in process %d", name, os.getpid())


def _difference(theirs: Any, name: str) -> str | None:
    """Say how FastDeploy's class `theirs` differs from what the plugin expects of `name`, or return None."""
    if not inspect.isclass(theirs):
        return f"{_FACTORY} has no class {name}"
    for method, expected in _EXPECTED[name][1].items():
        if not callable(function := getattr(theirs, method, None)):
            return f"{name} has no method {method}"
        found = tuple(inspect.signature(function).parameters)[1:]
        if expected not in (found, len(found)):
            return f"{name}.{method} takes other arguments ({', '.join(found)})"
    return None
