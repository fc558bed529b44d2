"""Takes back the saves that were in flight to a shared store while any machine erased their blocks.

Whoever erases first leaves the time in the store, and a writer reads it after writing. So each object is either written
before the erasure looks for it, or deleted by its writer. The times are read at most twice a second, in the background.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from kvconnector.backend import Request, Scope
from kvconnector.backend.erasure import Erasure
from kvconnector.base import clock
from kvconnector.base.threads import start_thread
from kvconnector.keys import encoding

PAUSE_SECONDS = 0.5
_MOST_WAITING = 4096
_LATEST = encoding.digest("latest erasure")


class Notices(Protocol):
    """Keeps a time under each of some keys, where a `clear` of the namespace does not delete it."""

    def read(self, keys: Sequence[bytes]) -> list[int]:
        """Return the times that exist."""

    def write(self, key: bytes, when: int) -> None: ...


class _Save(NamedTuple):
    began: int
    ended: int
    notices: list[bytes]  # the keys of the erasures that would cover it
    take_back: Callable[[], None]


class Recall:
    """Watches one backend's saves. Any thread may use it."""

    def __init__(self, notices: Notices) -> None:
        self._notices, self._lock = notices, threading.Lock()
        self._waiting: list[_Save] = []
        self._announced = 0
        self._has_thread, self._closed = False, threading.Event()

    def announce(self, erasure: Erasure, scopes: Sequence[Scope]) -> None:
        """Leave the time for the writers of `erasure`. `scopes` are those that it covers, if it is of one model."""
        self._announced = when = clock.now()
        for scope in [scope.digest for scope in scopes] if erasure.is_model else [None]:
            self._notices.write(_key(scope, erasure.salt_digest), when)
        self._notices.write(_LATEST, when)

    @contextmanager
    def saving(self, request: Request, take_back: Callable[[], None]) -> Iterator[None]:
        """Enclose the writes of `request`. `take_back` deletes what they may have stored."""
        started = clock.now()
        try:
            yield
        finally:
            if not request._job.is_own:
                keys = [_key(scope, salt) for scope in (None, request.scope) for salt in (None, request._salt_digest)]
                save = _Save(request._began, clock.now(), keys, take_back)
                is_suspect = save.ended - started > PAUSE_SECONDS * clock.SECOND or self._announced >= save.began
                if not (is_suspect and request.remaining and self._check([save])):
                    self._queue([save])

    def flush(self) -> None:
        """Check the saves that are waiting, on this thread."""
        with self._lock:
            saves, self._waiting = self._waiting, []
        if saves and not self._check(saves):
            self._queue(saves)

    def close(self) -> None:
        with self._lock:
            self._waiting = []
            self._closed.set()

    def _queue(self, saves: list[_Save]) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._waiting += saves
            del self._waiting[:-_MOST_WAITING]
            self._has_thread = self._has_thread or start_thread("recall", self._work)

    def _work(self) -> None:
        while True:
            self._closed.wait(PAUSE_SECONDS)
            self.flush()
            with self._lock:
                if not self._waiting:
                    self._has_thread = False
                    return

    def _check(self, saves: list[_Save]) -> bool:
        """Take back those of `saves` that an erasure overlapped. Returns False if the store did not answer."""
        with suppress(Exception):  # the store's client; the engine's own calls report an outage
            latest = max(self._notices.read([_LATEST]), default=0)
            for save in saves:
                erased = self._notices.read(save.notices) if save.began <= latest else ()
                if any(save.began <= when <= save.ended for when in erased):
                    save.take_back()
            return True
        return False


def _key(scope: bytes | None, salt_digest: bytes | None) -> bytes:
    return encoding.digest("erasure", scope=scope, salt=salt_digest)
