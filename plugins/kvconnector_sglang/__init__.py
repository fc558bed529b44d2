"""kvconnector as a storage backend of SGLang's hierarchical cache."""

from kvconnector_sglang.storage import KVConnectorStorage

__all__ = ["KVConnectorStorage"]
