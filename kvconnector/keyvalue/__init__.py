"""Offers simpler base classes for a backend whose store keeps plain values under names."""

from kvconnector.keyvalue.backend import KeyValueBackend
from kvconnector.keyvalue.packed.backend import PackedBackend

__all__ = ["KeyValueBackend", "PackedBackend"]
