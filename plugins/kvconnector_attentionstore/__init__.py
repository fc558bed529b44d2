"""The `attentionstore` backend, over Baidu's SDK or over the embedded store."""

from kvconnector_attentionstore.backend import AttentionStoreBackend

__all__ = ["AttentionStoreBackend"]
