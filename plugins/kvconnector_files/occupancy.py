"""Reads how full the store is from its ledger, without creating or changing anything."""

import os
from contextlib import suppress

from kvconnector.backend import Occupancy
from kvconnector.settings import Settings
from kvconnector_files.errors import translated
from kvconnector_files.ledger import Ledger
from kvconnector_files.quota import Quota
from kvconnector_files.store import Store


def read(store: Store, settings: Settings) -> list[Occupancy]:
    """Return nothing if there is no store, or until its first scan has found out what it holds."""
    with suppress(FileNotFoundError), translated(store.volume), store.entered() as root:
        ledger = Ledger(store)
        if (state := ledger.peek(root)) and state.scan:
            limit = state.limit or Quota(ledger, settings, os.statvfs(root)).limit(state)
            # Hosts agree on nothing else about a mount than, usually, its path.
            return [Occupancy("files", str(store.path), state.used, limit)]
    return []
