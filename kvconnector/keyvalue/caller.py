"""Calls a store for a command, with a time limit."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from kvconnector.backend import printable
from kvconnector.base.errors import BackendUnavailable
from kvconnector.base.threads import ThreadPool

_T = TypeVar("_T")


class Caller:
    """Calls the store on other threads, so that a store which hangs cannot hang the command."""

    def __init__(self, seconds: float, threads: int = 1) -> None:
        self.seconds = seconds
        self._pool = ThreadPool("inventory", threads, threads)

    def call(self, function: Callable[[], _T]) -> _T:
        """Return the result of `function`. Raises `BackendUnavailable` if it fails or is late."""
        if not wait([calling := self._pool.call(function)], self.seconds).done:
            raise BackendUnavailable(f"it gave no answer in {self.seconds:g} s, which KVC_TIMEOUT allows")
        if (error := calling.exception()) and not isinstance(error, NotImplementedError):
            raise BackendUnavailable(printable(error) or type(error).__name__) from error
        return calling.result()

    def close(self) -> None:
        self._pool.close()
