"""Touches the heads of used chains again later, so that the server evicts their tails first.

The server's LRU clock counts whole seconds, and it evicts the oldest of a few sampled keys. So the order of touches
within a second means nothing, and heads must be younger than tails by a wide margin.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvconnector import ConfigError

_FIRST_DELAY = 1.2  # a tick of that clock, which is updated ten times a second. Each later delay is twice the last.
_SHARES = (3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)  # of the names, nearest to the heads, for each delay
_SAME_RENEWAL = 0.05  # the core passes a large renewal in calls that follow at once, and pauses longer between two
_CALL_NAMES = 4096
_MAX_NAMES = 1 << 17


@dataclass(eq=False)
class _Renewal:
    names: list[str]  # from tails to heads
    touched_at: float
    repeats: int = 0

    @property
    def due(self) -> float:
        return self.touched_at + _FIRST_DELAY * (1 << self.repeats)


class Renewals:
    """Calls `touch(names, deadline)` at once, and then on a background thread for ever fewer of the names."""

    def __init__(self, touch: Callable[[Sequence[str], float], None], seconds: float) -> None:
        self._touch, self._seconds = touch, seconds
        self._changed = threading.Condition()
        self._waiting: deque[_Renewal] = deque()
        self._has_thread = self._is_closed = False

    def renew(self, names: list[str], deadline: float) -> None:
        """Mark `names` as used. They are in order from tails to heads."""
        began = time.monotonic()
        self._touch(names, deadline)
        with self._changed:
            if self._waiting and began - self._waiting[-1].touched_at < _SAME_RENEWAL:
                names = self._waiting.pop().names + names
            self._waiting.append(_Renewal(names[-_MAX_NAMES:], time.monotonic()))
            while sum(len(renewal.names) for renewal in self._waiting) > _MAX_NAMES:
                self._waiting.popleft()
            if not self._has_thread:
                threading.Thread(target=self._work, name="kvconnector-renewal", daemon=True).start()
                self._has_thread = True
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _work(self) -> None:
        while names := self._wait_for_next():
            deadline = time.monotonic() + self._seconds
            with suppress(OSError, ConfigError):  # only the order of eviction is lost, and real calls report the fault
                for first in range(0, len(names), _CALL_NAMES):
                    self._touch(names[first : first + _CALL_NAMES], deadline)

    def _wait_for_next(self) -> list[str]:
        """Return the names that are due next, or none when the thread is to end."""
        with self._changed:
            while self._waiting and not self._is_closed:
                renewal = min(self._waiting, key=lambda each: each.due)
                if (seconds := renewal.due - time.monotonic()) > 0:
                    self._changed.wait(seconds)
                    continue
                share = _SHARES[renewal.repeats] / (_SHARES[renewal.repeats - 1] if renewal.repeats else 1)
                renewal.names = renewal.names[-max(1, int(share * len(renewal.names))) :]
                renewal.repeats += 1
                if renewal.repeats == len(_SHARES) or len(renewal.names) == 1:
                    self._waiting.remove(renewal)
                return renewal.names
            self._has_thread = False
            return []
