"""Provides the `mooncake` backend, which shares a cache between machines through a Mooncake Store."""

from kvconnector_mooncake.backend import MooncakeBackend
from kvconnector_mooncake.throwaway import throwaway_cluster

__all__ = ["MooncakeBackend", "throwaway_cluster"]
