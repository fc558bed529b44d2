"""Delays a fork while any thread is inside SQLite. The child would inherit locked mutexes that nothing unlocks."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_WAIT_SECONDS = 3.0  # the longest that a fork is delayed; a transaction takes milliseconds


class _ForkBarrier:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside = self._forks = 0

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Make a fork in another thread wait until this context ends."""
        with self._changed:
            self._changed.wait_for(lambda: not self._forks, _WAIT_SECONDS)
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def before(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._inside, _WAIT_SECONDS)

    def after(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_barrier = _ForkBarrier()
postponed = _barrier.postponed
os.register_at_fork(before=_barrier.before, after_in_parent=_barrier.after, after_in_child=_barrier.reset)
