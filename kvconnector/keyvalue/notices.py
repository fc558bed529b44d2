"""Keeps the times of a namespace's erasures as values of a key-value store."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

from kvconnector.backend import Status, checksum
from kvconnector.keyvalue import objects
from kvconnector.keyvalue.staging import Staging

if TYPE_CHECKING:
    from kvconnector.keyvalue.backend import KeyValueBackend

_TIME_BYTES = 8


class ValueNotices:
    """Implements `recall.Notices`, with buffers from `staging`."""

    def __init__(self, store: KeyValueBackend, staging: Staging) -> None:
        self._store, self._staging, self._seconds = store, staging, store.settings.timeout
        self._prefix = objects.name_prefix(store.settings.namespace, "erasures")

    def read(self, keys: Sequence[bytes]) -> list[int]:
        names = [self._prefix + key.hex() for key in keys]
        if not (names := list(compress(names, self._store.exists(names, self._seconds)))):
            return []
        with self._staging.batches(_TIME_BYTES, range(len(names)), self._seconds) as batches:
            (batch,) = batches
            batch.transfer(self._store.get, names, self._seconds)
            sound = (at for at in batch.having(Status.OK) if objects.is_intact(names[at], batch.values[at]))
            return [int.from_bytes(batch.values[at][:_TIME_BYTES], "little") for at in sound]

    def write(self, key: bytes, when: int) -> None:
        """A store that is full drops the notice. The erasure is what makes room there, so it has to go on."""
        names, content = [self._prefix + key.hex()], when.to_bytes(_TIME_BYTES, "little")
        self._store.delete(names, self._seconds)
        with self._staging.batches(_TIME_BYTES, range(1), self._seconds) as batches:
            (batch,) = batches
            batch.values[0][:_TIME_BYTES] = content
            objects.seal(batch.values[0], checksum(key, content))
            batch.transfer(self._store.put, names, self._seconds)
