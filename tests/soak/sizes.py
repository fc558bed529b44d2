"""Scales the product's sizes down to the campaign's, or each chain would be one pack and one slice."""

from kvconnector.dispatch import copies, feed
from kvconnector.keyvalue.packed import packs
from kvconnector_s3.client import Client

_SECTION_BYTES = 100_000  # 32 of the usual blocks, so a chain has up to five sections, and branches within the third
_SLICE_BYTES = 300_000


def shorten_sections():
    """All the processes that use one store must agree on this."""
    _set(packs, "_SECTION_BYTES", _SECTION_BYTES)


def shorten_slices():
    _set(feed, "SLICE_BYTES", _SLICE_BYTES)
    _set(feed, "_LEAST_SLICE", _SLICE_BYTES // 4)
    assert copies.first_slice.__defaults__ == (copies.SLICE_BYTES,)
    copies.first_slice.__defaults__ = (_SLICE_BYTES,)


def keep_few_connections():
    """obstore keeps a burst's spare connections for longer than a stage lasts, which would look like a leak."""
    store = Client.store

    def with_few_connections(client, seconds):
        client._options["pool_max_idle_per_host"] = "4"
        return store(client, seconds)

    Client.store = with_few_connections


def _set(module, name, value):
    assert hasattr(module, name)
    setattr(module, name, value)
