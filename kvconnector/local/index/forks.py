"""Delays a fork while any thread is inside SQLite. The child would inherit locked mutexes that nothing unlocks."""

import os
import threading

_WAIT_SECONDS = 3.0  # the longest that a fork is delayed; a transaction takes milliseconds


class _ForkBarrier:
    """A context that makes a fork in another thread wait until it ends."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside = self._forks = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._forks:
                self._changed.wait_for(lambda: not self._forks, _WAIT_SECONDS)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._forks:
                self._changed.notify_all()

    def before(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._inside, _WAIT_SECONDS)

    def after(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


postponed = _ForkBarrier()
os.register_at_fork(before=postponed.before, after_in_parent=postponed.after, after_in_child=postponed.reset)
