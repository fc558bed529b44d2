"""Guards an engine's memory, so that no copy can touch it after the call that asked for the copy has ended."""

import threading
import time


class DeadlineExceeded(TimeoutError):
    """The call has timed out, so the engine's memory may no longer be touched. A backend lets this pass."""


class Gate:
    """Allows copies until `deadline`, a `time.monotonic` value, or until `shut` is called.

    `with gate:` holds it open. `shut` waits for that block, so the code inside must be short or call `check` often.
    Code that only records a result takes `lock` instead, and does nothing if no time is `remaining`.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.held_up = False  # a copy had to wait for the engine, so a timeout is not the backend's fault
        self.lock = threading.Lock()
        self._inside = 0
        self._shut = False
        self._emptied: threading.Event | None = None

    @property
    def remaining(self) -> float:
        """The seconds left, or 0."""
        return 0.0 if self._shut else max(0.0, self.deadline - time.monotonic())

    def check(self) -> None:
        """Raise `DeadlineExceeded` when no time is left."""
        if not self.remaining:
            raise DeadlineExceeded("the deadline has passed")

    def __enter__(self) -> None:
        with self.lock:
            self.check()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._inside -= 1
            if self._emptied and not self._inside:
                self._emptied.set()

    def shut(self) -> None:
        """Refuse new copies, and return once the running ones have finished."""
        with self.lock:
            self._shut = True
            if self._inside and not self._emptied:
                self._emptied = threading.Event()
        if self._emptied:
            self._emptied.wait()
