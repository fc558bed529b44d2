"""The SGLang plugin, which makes kvconnector a storage backend of SGLang's hierarchical cache (HiCache)."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvconnector_sglang.storage import KVConnectorStorage

__all__ = ["KVConnectorStorage"]


def __getattr__(name: str) -> Any:
    """Import the class at first use, so that the commands can load `key_scheme` without importing SGLang."""
    if name != "KVConnectorStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvconnector_sglang.storage import KVConnectorStorage

    return KVConnectorStorage
