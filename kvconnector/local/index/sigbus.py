"""Keeps a process alive when a file that SQLite has mapped is cut under it. This needs the C kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

try:
    from kvconnector.memory._kernel import lower_shield, raise_shield
except ImportError:
    lower_shield = raise_shield = int


@contextmanager
def sigbus_guard(on_loss: Callable[[], None]) -> Iterator[None]:
    """Have this thread find zeros where a mapped page is gone, instead of dying of SIGBUS, and then call `on_loss`.

    The zeros are this process's own, so the mapping is no longer shared and must be given up.
    """
    lost_before = raise_shield()
    try:
        yield
    finally:
        if lower_shield() != lost_before:
            on_loss()
