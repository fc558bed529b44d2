"""The lock in KVC_LOCK_FILE, which keeps copies from running during an engine's model step."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvconnector.base.errors import ConfigError
from kvconnector.base.file_lock import try_lock
from kvconnector.memory.gate import Gate

_POLL_SECONDS = 0.0005


def _open(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o600)


def check(path: Path) -> None:
    """Raise `ConfigError` unless the file can be opened or made."""
    try:
        os.close(_open(path))
    except OSError as error:
        raise ConfigError(f"KVC_LOCK_FILE names {str(path)!r}, which cannot be opened: {error.strerror}") from None


@contextmanager
def held(path: Path, gate: Gate) -> Iterator[None]:
    """Hold the lock, waiting for it only while `gate` is open."""
    # A lock belongs to its descriptor: on a shared one, one thread's unlock would free another's hold.
    descriptor = _open(path)
    try:
        with gate.waiting():
            while not try_lock(descriptor):
                gate.check()
                time.sleep(_POLL_SECONDS)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough once a fork has copied the descriptor
        os.close(descriptor)
