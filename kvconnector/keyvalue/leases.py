"""Renews the leases of recently used chains from tail to head, so that a store evicts a chain's tail before its head.

A block is useless without those before it. But calls go from head to tail, and a long prompt is saved in many calls, so
a store that evicts the least recently used object would take the head first.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from kvconnector.base.threads import start_thread

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # the uses during one pause share a renewal
_PAUSE_FACTOR = 10  # times the length of the last renewal, which bounds the share of time that renewals take
_MAX_REMEMBERED = 1 << 17
_GROUP_KEYS, _CALL_KEYS = 1024, 4096
# A store orders groups, but not the keys within one. So a partly evicted group wastes blocks, at most 1 in 32.
_DEPTHS_FOR_EACH_IN_GROUP = 32

Renew = Callable[[Sequence[Sequence[bytes]], float], None]


class Leases:
    """Calls `renew(groups, seconds)` on a background thread, soon after chains have been used."""

    def __init__(self, renew: Renew, seconds: float) -> None:
        self._renew, self._seconds = renew, seconds
        self._lock, self._renewing, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._parents: dict[bytes, bytes] = {}  # kept between calls, since a call may have only a chain's new keys
        self._tails: set[bytes] = set()
        self._has_thread = False

    def record_use(self, keys: Sequence[bytes], parent: bytes | None) -> None:
        """Note that the chain was used as far as the last of `keys`. `parent` is the key before the first."""
        with self._lock:
            self._parents.update(zip(keys[1:], keys, strict=False))
            if parent:
                self._parents[keys[0]] = parent
            if keys[-1] in self._parents:
                self._tails.add(keys[-1])
                self._has_thread = self._has_thread or start_thread("leases", self._work)

    def flush(self, seconds: float) -> None:
        """Renew now what is due, within about `seconds`."""
        deadline = time.monotonic() + seconds
        if not self._renewing.acquire(timeout=seconds):
            return
        try:
            with suppress(Exception):  # the store's client: only the order of eviction is lost, and real calls report
                for groups in _in_calls(self._take_groups()):
                    if (left := deadline - time.monotonic()) > 0:
                        self._renew(groups, left)
        finally:
            self._renewing.release()

    def close(self) -> None:
        self._closed.set()

    def _work(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._closed.wait(pause):
            with self._lock:
                if not self._tails:
                    self._has_thread = False
                    return
            began = time.monotonic()
            self.flush(self._seconds)
            pause = min(max(_SHORTEST_PAUSE, _PAUSE_FACTOR * (time.monotonic() - began)), _LONGEST_PAUSE)

    def _take_groups(self) -> list[list[bytes]]:
        """Return the keys of the chains that are due, each once, in groups from the deepest to the heads."""
        with self._lock:
            tails, self._tails, parents = self._tails, set(), self._parents
        depths = _depths(tails, parents)
        if len(parents) > _MAX_REMEMBERED:
            in_use = {key: parents[key] for key in itertools.islice(depths, _MAX_REMEMBERED // 2) if key in parents}
            with self._lock:
                self._parents = in_use
        by_depth = defaultdict(list)
        for key, depth in depths.items():
            by_depth[depth].append(key)
        groups, first = [], 0
        while first < len(by_depth):
            end = first + max(1, first // _DEPTHS_FOR_EACH_IN_GROUP)
            groups.append([key for depth in reversed(range(first, end)) for key in by_depth.get(depth, ())])
            first = end
        return groups[::-1]


def _depths(tails: set[bytes], parents: dict[bytes, bytes]) -> dict[bytes, int]:
    """Return how many known keys come before each of `tails`, and before each key that leads to one."""
    depths: dict[bytes, int] = {}
    for tail in tails:
        path: dict[bytes, None] = {}
        key: bytes | None = tail
        while key and key not in depths and key not in path:  # an engine's own hashes may repeat
            path[key] = None
            key = parents.get(key)
        depths.update(zip(reversed(path), itertools.count(depths.get(key or b"", -1) + 1), strict=False))
    return depths


def _in_calls(groups: list[list[bytes]]) -> Iterator[list[list[bytes]]]:
    call: list[list[bytes]] = []
    for group in groups:
        for first in range(0, len(group), _GROUP_KEYS):
            call.append(group[first : first + _GROUP_KEYS])
            if sum(map(len, call)) >= _CALL_KEYS:
                yield call
                call = []
    if call:
        yield call
