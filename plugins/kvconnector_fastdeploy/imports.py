"""Runs a function on one of FastDeploy's modules as soon as that has been imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Change = Callable[[ModuleType], None]


def on_import(name: str, change: _Change) -> None:
    """Call `change` with the module `name`: now if it is imported, and otherwise as soon as it is.

    Plugins run while FastDeploy is only partly imported, so importing the module here could cause a circular import.
    """
    if name in sys.modules:
        change(sys.modules[name])
    elif not any(isinstance(finder, _Finder) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(name, change))


class _Finder(MetaPathFinder):
    def __init__(self, name: str, change: _Change) -> None:
        self.name, self._change = name, change

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path if name == self.name else ():
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if (spec := finder.find_spec(name, path, target)) and spec.loader:
                spec.loader = _Loader(spec.loader, self._change)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, loader: Loader, change: _Change) -> None:
        self._loader, self._change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)  # FastDeploy reads data files that lie in its packages

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._change(module)
