"""Shortens Python's thread switch interval while a load is in flight.

A thread that has released the GIL, as for a system call or a copy, waits for one switch interval to get it back from a
busy thread. That is 5 ms by default, and a load waits many times.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SHORT = 50e-6
# Each thread that waits for the GIL wakes once in an interval. Dozens that do so every 50 µs can stall a process for
# a second, so the interval grows with every so many threads that work in parallel.
_THREADS_AT_SHORT = 2
_ROUNDING = 0.5e-6  # Python rounds the interval down to whole microseconds


class _ShortInterval:
    """Keeps the interval short from the first `hold` until every holder has been released."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._workers: set[object] = set()
        self._before = self._ours = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        self.hold(holder := object())
        try:
            yield
        finally:
            self.release(holder)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count this thread as one of those that work in parallel, and may all want the GIL at once."""
        with self._lock:
            self._workers.add(worker := object())
            self._adjust()
        try:
            yield
        finally:
            with self._lock:
                self._workers.discard(worker)
                self._adjust()

    def hold(self, holder: object) -> None:
        with self._lock:
            if not self._holders:
                self._before = self._ours = sys.getswitchinterval()
                self._adjust()
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        """End a `hold`. An interval that the program has set in the meantime is left as it is."""
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._restore()

    def after_fork(self) -> None:
        """Forget the parent's loads, which never end in the child."""
        self._lock, self._holders, self._workers = threading.Lock(), set(), set()
        self._restore()

    def _adjust(self) -> None:
        if sys.getswitchinterval() == self._ours:
            short = _SHORT * max(1, len(self._workers) / _THREADS_AT_SHORT)
            sys.setswitchinterval(min(self._before, short) + _ROUNDING)
            self._ours = sys.getswitchinterval()

    def _restore(self) -> None:
        if sys.getswitchinterval() == self._ours:
            sys.setswitchinterval(self._before + _ROUNDING)
        self._ours = 0.0


short_interval = _ShortInterval()
os.register_at_fork(after_in_child=short_interval.after_fork)
