"""Keeps the process alive when a file that SQLite has mapped is truncated. This needs the C kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

try:
    from kvconnector.memory._kernel import lower_shield, raise_shield
except ImportError:
    lower_shield = raise_shield = int


@contextmanager
def sigbus_guard(on_loss: Callable[[], None]) -> Iterator[None]:
    """Make this thread read zeros from a mapped page that no longer exists, instead of dying of SIGBUS.

    If that happened, `on_loss` is called at the end. The zeros are private to this process, so the mapping is no longer
    shared and must not be used again.
    """
    lost_before = raise_shield()
    try:
        yield
    finally:
        if lower_shield() != lost_before:
            on_loss()
