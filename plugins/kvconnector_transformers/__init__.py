"""The Hugging Face transformers plugin, whose `generate` starts from the longest stored prefix."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvconnector_transformers.model import CachedModel

__all__ = ["CachedModel"]


def __getattr__(name: str) -> Any:
    """Import the class at first use, so that the commands can load `key_scheme` without importing torch."""
    if name != "CachedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if missing := [package for package in ("torch", "transformers") if not find_spec(package)]:
        raise ModuleNotFoundError(f"CachedModel needs the `transformers` extra: run pip install {' '.join(missing)}")
    from kvconnector_transformers.model import CachedModel

    return CachedModel
