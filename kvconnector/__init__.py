"""Saves an LLM engine's paged KV cache and loads it back, verified."""

from kvconnector.backend.result import Transfer
from kvconnector.base.errors import BackendUnavailable, ConfigError
from kvconnector.connector import Connector, Prefetch, connect
from kvconnector.dispatch.watch.follower import Watch
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.layout import Layout
from kvconnector.keys.media import Media
from kvconnector.keys.prefix import Prefix
from kvconnector.memory.cache import PagedCache

__all__ = [
    "BackendUnavailable",
    "ConfigError",
    "Connector",
    "Layout",
    "Media",
    "ModelIdentity",
    "PagedCache",
    "Prefetch",
    "Prefix",
    "Transfer",
    "Watch",
    "connect",
]
