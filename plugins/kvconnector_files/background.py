"""Runs a function on a daemon thread, which a file system that hangs cannot make the interpreter wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_background(function: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:  # noqa: BLE001 - raised again for whoever waits
            future.set_exception(error)

    threading.Thread(target=run, name="kvconnector-files", daemon=True).start()
    return future
