"""Remembers the blocks that this process found corrupt, since the store cannot delete them."""

import threading
from collections import OrderedDict

_MOST_BLOCKS = 1 << 16


class Damage:
    """Maps a key to the number of its first unused spare name. If an entry is dropped, the next load finds it again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spares: OrderedDict[bytes, int] = OrderedDict()

    def spare_for(self, key: bytes) -> int | None:
        return self._spares.get(key)

    def note(self, key: bytes, spare: int) -> None:
        with self._lock:
            self._spares[key] = spare
            if len(self._spares) > _MOST_BLOCKS:
                self._spares.popitem(last=False)

    def forget(self, key: bytes) -> None:
        with self._lock:
            self._spares.pop(key, None)
