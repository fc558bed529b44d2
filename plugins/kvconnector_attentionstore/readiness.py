"""Bounded waits for the AttentionStore service, which refuses calls until it has set up its memory, and may hang."""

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
    """Match a block and one token more until any answer comes. Of the SDK's errors, only one is waited out."""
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
    """Run `work` on a thread that is left behind if it hangs, since the SDK may ignore its own timeout."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - handed to whoever waits
            future.set_exception(error)

    threading.Thread(target=run, name="kvconnector-attentionstore", daemon=True).start()
    return future


def result(future: Future[_T], seconds: float) -> _T:
    """Wait for what was `started`."""
    if not wait([future], seconds).done:
        raise TimeoutError(f"the AttentionStore SDK gave no answer in {seconds:.3g} s")
    return future.result()
