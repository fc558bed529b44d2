"""Puts our classes in the place of FastDeploy's, which has no plugin group for storage."""

import inspect
import logging
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import kvconnector as kvc
from kvconnector_fastdeploy.keys import KeyStore
from kvconnector_fastdeploy.tokens import TokenStore

logger = logging.getLogger("kvconnector")

_FACTORY = "fastdeploy.cache_manager.transfer_factory"
_BATCH = ("keys", "target_locations", "target_sizes")
# For each method, how many arguments FastDeploy passes by position or, where it passes them by keyword, their names.
_EXPECTED: dict[str, tuple[type, dict[str, int | tuple[str, ...]]]] = {
    "MooncakeStore": (KeyStore, {"register_buffer": 2, "query": 5, "batch_get": _BATCH, "batch_set": _BATCH}),
    "AttentionStore": (TokenStore, {"query": 4, "read": 7, "write": 7, "flush_token_index": 4}),
}


def register() -> None:
    """The entry point, run in every FastDeploy process. Does nothing unless FD_PLUGINS names `kvconnector`."""
    if "kvconnector" not in (name.strip() for name in os.environ.get("FD_PLUGINS", "").split(",")):
        return
    if os.environ.get("ENABLE_V1_KVCACHE_MANAGER", "").strip() not in ("", "0"):
        raise kvc.ConfigError(
            "kvconnector works with FastDeploy's default cache manager: unset ENABLE_V1_KVCACHE_MANAGER"
        )
    # FastDeploy is only partly imported at this point, so importing more of it could close a cycle.
    if _FACTORY in sys.modules:
        _replace_classes(sys.modules[_FACTORY])
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path if name == _FACTORY else ():
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if (spec := finder.find_spec(name, path, target)) and spec.loader:
                spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)  # FastDeploy reads data files that lie in this package

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _replace_classes(module)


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
        logger.info("kvconnector has replaced FastDeploy's %s in process %d", name, os.getpid())


def _difference(theirs: Any, name: str) -> str | None:
    if not inspect.isclass(theirs):
        return f"{_FACTORY} has no class {name}"
    for method, expected in _EXPECTED[name][1].items():
        if not callable(function := getattr(theirs, method, None)):
            return f"{name} has no method {method}"
        found = tuple(inspect.signature(function).parameters)[1:]
        if expected not in (found, len(found)):
            return f"{name}.{method} takes other arguments ({', '.join(found)})"
    return None
