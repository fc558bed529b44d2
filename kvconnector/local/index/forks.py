"""Keeps forks and SQLite apart. A child would inherit its mutexes and locks as they were, held for ever."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 3.0  # seconds for which a fork waits; a transaction takes milliseconds


class _Fence:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside = self._forks = 0

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """Make a fork wait until this is over."""
        with self._changed:
            self._changed.wait_for(lambda: not self._forks, _PATIENCE)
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
            self._changed.wait_for(lambda: not self._inside, _PATIENCE)

    def after(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_fence = _Fence()
held_off = _fence.held_off
os.register_at_fork(before=_fence.before, after_in_parent=_fence.after, after_in_child=_fence.reset)
