"""Offers a simpler base class for a backend whose store keeps plain values under names."""

from kvconnector.keyvalue.backend import KeyValueBackend

__all__ = ["KeyValueBackend"]
