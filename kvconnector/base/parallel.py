"""Works through a sequence on several threads, of which the caller's is one."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvconnector.base.switch_interval import short_interval
from kvconnector.base.threads import ThreadPool

_T = TypeVar("_T")


def for_each(pool: ThreadPool, items: Sequence[_T], work: Callable[[_T], bool | None], threads: int) -> None:
    """Call `work` for each item, starting them in order, on up to `threads` threads at once.

    No further item is started once one has raised or returned False. This returns when all that were started have
    ended, and then raises the first error. It never waits for a thread of `pool` to become free.
    """
    changed, waiting = threading.Condition(), list(reversed(items))
    errors: list[BaseException] = []
    running = 0

    def take_turns() -> None:
        nonlocal running
        while True:
            with changed:
                if not waiting:
                    return
                item, running = waiting.pop(), running + 1
            goes_on: bool | None = False
            try:
                with short_interval.working():
                    goes_on = work(item)
            except BaseException as error:  # noqa: BLE001 - raised again on the caller's thread
                errors.append(error)
            with changed:
                running -= 1
                if goes_on is False:
                    waiting.clear()
                changed.notify()

    for _ in range(min(threads, len(items)) - 1):
        pool.submit(lambda: take_turns())  # a pool tells its tasks apart by identity
    take_turns()
    with changed:
        changed.wait_for(lambda: not running)
    if errors:
        raise errors[0]
