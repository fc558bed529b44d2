"""Tracks this process's running saves, so that none evicts the head of its own prompt to make room for the tail."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

_FAR_AHEAD = 60 * 10**9  # a later time than this came from a clock that was wrong, and must not protect a pack for ever


@dataclass(eq=False)
class Save:
    """The chain of one save, and the file system's times of its first and its latest draft."""

    keys: Sequence[bytes] = ()
    transient: bool = False
    began: int = 0
    now: int = 0
    has_written: bool = False

    def saw(self, now: int) -> None:
        self.began, self.now = self.began or now, now

    def overlaps(self, used_at: int) -> bool:
        """Say whether a pack was used while this save wrote others. It may be another rank's head of this prompt."""
        return self.has_written and self.began <= used_at <= self.now + _FAR_AHEAD


class Saves:
    def __init__(self) -> None:
        self._running: set[Save] = set()

    @contextmanager
    def running(self, save: Save) -> Iterator[None]:
        self._running.add(save)
        try:
            yield
        finally:
            self._running.remove(save)

    def of(self, key: bytes) -> Save:
        """Return a running save that has `key`, or a new one for a pack that is being repaired."""
        return next((save for save in self._running.copy() if key in save.keys), None) or Save()
