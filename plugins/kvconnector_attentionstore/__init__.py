"""Provides the `attentionstore` backend, which stores blocks through Baidu's SDK or in the `local` backend."""

from kvconnector_attentionstore.backend import AttentionStoreBackend

__all__ = ["AttentionStoreBackend"]
