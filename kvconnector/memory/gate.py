"""Gate: the one way to an engine's memory, shut for good before a call returns."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class DeadlineExceeded(TimeoutError):
    """The call has timed out, so the engine's memory may no longer be touched. A backend lets this pass."""


class Gate:
    """Lets copies through until `deadline`, a `time.monotonic` value, or until it is shut."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.held_up = False  # the engine's lock kept a copy waiting, so lateness is not the store's fault
        self._changed = threading.Condition()
        self._inside = 0
        self._shut = False

    @property
    def remaining(self) -> float:
        """The seconds left, or 0."""
        return 0.0 if self._shut else max(0.0, self.deadline - time.monotonic())

    def check(self) -> None:
        """Raise `Expired` when no time is left."""
        if not self.remaining:
            raise DeadlineExceeded("the deadline has passed")

    @contextmanager
    def passage(self) -> Iterator[None]:
        """Keep `shut` waiting. Whatever runs inside must be short, or call `check` often."""
        with self._changed:
            self.check()
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def shut(self) -> None:
        """Return once no copy is running and none can begin."""
        with self._changed:
            self._shut = True
            self._changed.wait_for(lambda: not self._inside)
