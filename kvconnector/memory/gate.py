"""Guards an engine's memory, so that no copy can touch it after the call that asked for the copy has ended."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class DeadlineExceeded(TimeoutError):
    """The call has timed out, so the engine's memory may no longer be touched. A backend lets this pass."""


class Gate:
    """Allows copies until `deadline`, a `time.monotonic` value, or until `shut` is called.

    `with gate:` holds it open. `shut` waits for that block, so the code inside must be short or call `check` often.
    Code that only records a result takes `lock` instead, and does nothing if no time is `remaining`.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.lock = threading.Lock()
        self._inside = 0
        self.is_shut = bytearray(1)  # a flag that C code can watch
        self._waits = 0
        self._waited = self._waiting_since = 0.0
        self._emptied: threading.Event | None = None

    @property
    def remaining(self) -> float:
        """The seconds left, or 0."""
        return 0.0 if self.is_shut[0] else max(0.0, self.deadline - time.monotonic())

    @property
    def held_up(self) -> float:
        """The seconds that copies have spent in `waiting`."""
        with self.lock:
            return self._waited + (time.monotonic() - self._waiting_since if self._waits else 0.0)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count this block as a wait for the engine or its GPU, which is not the backend's fault."""
        with self.lock:
            if not self._waits:
                self._waiting_since = time.monotonic()
            self._waits += 1
        try:
            yield
        finally:
            with self.lock:
                self._waits -= 1
                if not self._waits:
                    self._waited += time.monotonic() - self._waiting_since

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
            self.is_shut[0] = 1
            if self._inside and not self._emptied:
                self._emptied = threading.Event()
        if self._emptied:
            self._emptied.wait()
