"""Pending: a value that a background thread is computing."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from kvconnector.base.threads import in_background

_T = TypeVar("_T")


class Pending(Generic[_T]):
    """Starts `compute` at once, and starts it again in a forked child, to which the thread does not carry over."""

    def __init__(self, compute: Callable[[], _T]) -> None:
        self._compute = compute
        self._pid, self._future = os.getpid(), in_background("digest", compute)

    @property
    def future(self) -> Future[_T]:
        if self._pid != os.getpid():
            self._pid, self._future = os.getpid(), in_background("digest", self._compute)
        return self._future
