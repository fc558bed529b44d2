"""Lends staging memory within a budget."""

import ctypes
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Buffers:
    """Lends up to `budget` bytes at a time, or one larger buffer, and keeps returned ones within that budget."""

    def __init__(self, budget: int) -> None:
        self._budget, self._lent = budget, 0
        self._idle: list[tuple[mmap.mmap, int]] = []  # each with the most bytes that it has been lent for
        self._changed = threading.Condition()

    @contextmanager
    def lend(self, size: int, seconds: float) -> Iterator[memoryview]:
        """Wait up to `seconds` for room. After an error the buffer is not used again, as a client may still have it."""
        mapped = 1 << (size - 1).bit_length()  # only the pages that are touched take memory
        with self._changed:
            if not self._changed.wait_for(lambda: not self._lent or self._lent + size <= self._budget, seconds):
                raise TimeoutError("all staging memory was in use")
            self._lent += size
            fitting = [at for at, (memory, _) in enumerate(self._idle) if len(memory) == mapped]
            kept = self._idle.pop(fitting[-1]) if fitting else None
            while self._idle and self._lent + sum(touched for _, touched in self._idle) > self._budget:
                del self._idle[0]
        try:
            memory, touched = kept or (mmap.mmap(-1, mapped, flags=mmap.MAP_PRIVATE), 0)
            yield memoryview(memory)[:size]
            with self._changed:
                self._idle.append((memory, max(size, touched)))
        finally:
            with self._changed:
                self._lent -= size
                self._changed.notify_all()

    def close(self) -> None:
        """Release the buffers that are not in use."""
        with self._changed:
            self._idle.clear()
