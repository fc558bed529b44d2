"""Overlaps the transfers of a call's batches with each other, and with the copies to and from the engine."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from kvconnector.base.threads import ThreadPool, in_background
from kvconnector.keyvalue.staging import Batch, Batches

Work = Callable[[Batch], None]


@contextmanager
def meanwhile(copy: Work, batch: Batch | None) -> Iterator[None]:
    """Copy `batch` on another thread, while this one calls the store."""
    if batch is None:
        yield
        return
    copying = in_background("staging", lambda: copy(batch))
    try:
        yield
    finally:
        wait([copying])
    copying.result()


def run_concurrently(
    pool: ThreadPool, batches: Batches, prepare: Work, transfer: Work, finish: Callable[[Batch], bool]
) -> None:
    """Run `transfer` on `pool` for as many batches as have memory, with `prepare` and `finish` in order on this thread.

    No further batch is started once a transfer has raised or `finish` has returned False. Every batch that was started
    is finished, and then the first error is raised. This never returns during a transfer: the core limits how many of
    its threads can hang, and that must limit the pool's too.
    """
    started: deque[tuple[Batch, Future[None]]] = deque()
    errors: list[BaseException] = []
    goes_on = True

    def finish_oldest() -> bool:
        batch, moving = started.popleft()
        if error := moving.exception():
            errors.append(error)
        return finish(batch) and not error

    try:
        for batch in batches:
            prepare(batch)
            started.append((batch, pool.call(lambda batch=batch: transfer(batch))))  # type: ignore[misc]
            while started and (len(started) == batches.slots or started[0][1].done()):
                goes_on &= finish_oldest()
            if not goes_on:
                break
    finally:
        try:
            while started:
                finish_oldest()
        finally:
            wait([moving for _, moving in started])
    if errors:
        raise errors[0]
