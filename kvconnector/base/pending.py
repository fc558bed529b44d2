"""A value that a background thread is still computing."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from kvconnector.base.threads import in_background

_T = TypeVar("_T")


class Pending(Generic[_T]):
    """Starts `compute` at once. A forked child does not inherit the thread, so it starts `compute` again."""

    def __init__(self, compute: Callable[[], _T]) -> None:
        self._compute = compute
        self._pid, self._future = os.getpid(), in_background("digest", compute)

    @property
    def future(self) -> Future[_T]:
        if self._pid != os.getpid():
            self._pid, self._future = os.getpid(), in_background("digest", self._compute)
        return self._future
