"""Loads obstore so that it works in this process, even after a fork."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvconnector import ConfigError


@dataclass(frozen=True)
class Library:
    """obstore's `functions`, its `S3Store`, and the base class of its exceptions."""

    functions: Any
    store_class: Any
    error_class: type[Exception]


def load() -> Library:
    """Return the library. Raises `ConfigError` if it is not installed."""
    return _load(os.getpid())


@functools.cache
def _load(pid: int) -> Library:
    """obstore starts its I/O threads once for each loaded copy. A forked child lacks them, and would wait for ever.

    So if this process's parent may have used obstore, the process gets a copy of its own.
    """
    may_be_inherited = "obstore" in sys.modules
    try:
        import obstore
    except ModuleNotFoundError:
        raise ConfigError("the s3 backend needs obstore: run pip install 'kvconnector[s3]'") from None
    if not may_be_inherited:
        return Library(obstore, obstore.store.S3Store, obstore.exceptions.BaseError)
    copy = _copy_extension("obstore._obstore")
    return Library(copy, copy._store.S3Store, copy.exceptions.BaseError)


def _copy_extension(name: str) -> Any:
    # The file stays open, because the dynamic loader would take a later copy under the same path for this one.
    path = Path(f"/proc/self/fd/{os.memfd_create(name)}")
    path.write_bytes(Path(str(sys.modules[name].__file__)).read_bytes())
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    theirs = {each: module for each, module in sys.modules.copy().items() if each.startswith("obstore.")}
    try:
        copy = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
        loader.exec_module(copy)
    finally:
        sys.modules.update(theirs)  # the copy has registered its submodules in their place
    return copy
