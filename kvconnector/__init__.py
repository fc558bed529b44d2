"""Saves an LLM engine's paged KV cache and loads it back, verified."""

from kvconnector.cache import PagedCache
from kvconnector.connector import Connector, Prefetch, connect
from kvconnector.errors import BackendUnavailable, ConfigError
from kvconnector.identity import ModelIdentity
from kvconnector.layout import Layout
from kvconnector.media import Media
from kvconnector.prefix import Prefix
from kvconnector.result import Transfer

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
    "connect",
]
