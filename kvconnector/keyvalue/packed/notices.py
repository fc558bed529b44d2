"""Keeps the times of a namespace's erasures as objects beside the packs."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from kvconnector.keyvalue.packed import packs

if TYPE_CHECKING:
    from kvconnector.keyvalue.packed.backend import PackedBackend

_TIME_BYTES = 8


class ObjectNotices:
    """Implements `recall.Notices`. The objects are named like packs, so a store counts and evicts them as such."""

    def __init__(self, store: PackedBackend) -> None:
        self._store, self._seconds = store, store.settings.timeout
        self._folder = f"{packs.namespace_folder(store.settings.namespace, 'erasures')}{'0' * 32}-{_TIME_BYTES}/"

    def read(self, keys: Sequence[bytes]) -> list[int]:
        times, content = [], memoryview(bytearray(_TIME_BYTES))
        for name in (self._folder + key.hex() for key in keys):
            with suppress(FileNotFoundError), self._store.open_object(name, 0, _TIME_BYTES, self._seconds) as stream:
                if packs.fill(stream, content) == _TIME_BYTES:
                    times.append(int.from_bytes(content, "little"))
        return times

    def write(self, key: bytes, when: int) -> None:
        content = memoryview(bytearray(when.to_bytes(_TIME_BYTES, "little")))
        try:
            self._store.write_object(self._folder + key.hex(), content, self._seconds, replace=True)
        except OSError as error:  # the erasure is what makes room in a full store, so it has to go on
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
