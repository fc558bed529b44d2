"""Guards an engine's memory, so that no copy can touch it after the call that asked for the copy has ended."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class DeadlineExceeded(TimeoutError):
    """The call has timed out, so the engine's memory may no longer be touched. A backend lets this pass."""


class Gate:
    """Allows copies until `deadline`, a `time.monotonic` value, or until `shut` is called."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.held_up = False  # a copy had to wait for the engine, so a timeout is not the backend's fault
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
    def held_open(self) -> Iterator[None]:
        """Hold the gate open: `shut` waits for this block, so the code inside must be short or call `check` often."""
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
        """Refuse new copies, and return once the running ones have finished."""
        with self._changed:
            self._shut = True
            self._changed.wait_for(lambda: not self._inside)
