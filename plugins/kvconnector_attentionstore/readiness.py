"""Waits, with timeouts, for the AttentionStore service, which refuses calls until it has set up its memory."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import tenacity

from kvconnector_attentionstore.shapes import Client

_T = TypeVar("_T")
_NOT_READY = "cuda memory not ready"
_LONGEST_PAUSE = 5.0
PROBE_SECONDS = 5.0


def wait_until_ready(client: Client, block_size: int, error: type[Exception], seconds: float) -> None:
    """Repeat a small match until the service answers. Raises `TimeoutError` after `seconds`.

    Only the SDK's error for memory that is not ready is retried.
    """
    backoff = tenacity.wait_exponential(multiplier=0.05, max=_LONGEST_PAUSE)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda raised: isinstance(raised, error) and _NOT_READY in str(raised)),
        wait=lambda state: max(0.0, min(backoff(state), seconds - (state.seconds_since_start or 0))),
        stop=tenacity.stop_after_delay(seconds),
    )
    try:
        retrying(client.match, range(block_size + 1), 0, PROBE_SECONDS)
    except tenacity.RetryError:
        raise TimeoutError(f"the AttentionStore service still said {_NOT_READY!r} after {seconds:.3g} s") from None


def started(work: Callable[[], _T]) -> Future[_T]:
    """Run `work` on a daemon thread, which is abandoned if it hangs, since the SDK may ignore its own timeout."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - handed to whoever waits
            future.set_exception(error)

    threading.Thread(target=run, name="kvconnector-attentionstore", daemon=True).start()
    return future


def result(future: Future[_T], seconds: float) -> _T:
    """Return the result of a future from `started`. Raises `TimeoutError` after `seconds`."""
    if not wait([future], seconds).done:
        raise TimeoutError(f"the AttentionStore SDK gave no answer in {seconds:.3g} s")
    return future.result()
