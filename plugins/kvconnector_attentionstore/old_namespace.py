"""Reads the records that release 0.1.0 stored through the SDK, which lie in AS_NAMESPACE whatever their geometry."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import kvconnector as kvc
from kvconnector.backend import Scope, Status, printable
from kvconnector_attentionstore import readiness
from kvconnector_attentionstore.chain import Chain, runs
from kvconnector_attentionstore.driver import Driver, Moved
from kvconnector_attentionstore.staging import Buffer

logger = logging.getLogger("kvconnector")

_WARM_UP_TOKENS = 16
_WARM_UP_BYTES = 1 << 20


def warm_up_block(namespace: str) -> Chain:
    """Return the block that every `connect` to KVC_NAMESPACE `namespace` has written, and cannot remove."""
    regions = [(1, _WARM_UP_BYTES, _WARM_UP_BYTES)]
    layout = kvc.PagedCache.from_addresses(regions, _WARM_UP_TOKENS, num_blocks=1, dtype="uint8").layout
    scope = Scope(namespace, kvc.ModelIdentity("warm-up"), None, layout)
    return Chain(scope.digest, _WARM_UP_TOKENS, _WARM_UP_BYTES, False, 0, keys=(), tokens=range(_WARM_UP_TOKENS))


def was_used(old: Driver, warm_up: Chain) -> bool:
    """Say whether 0.1.0 left its warm-up block. If so, this service also accepts several geometries in a namespace."""
    seconds = readiness.PROBE_SECONDS
    try:
        return readiness.result(readiness.started(lambda: any(old.match(warm_up, range(1), seconds))), 2 * seconds)
    except OSError as error:  # as when another client has registered its own geometry there
        logger.info("AS_NAMESPACE itself is not searched for blocks of kvconnector 0.1.0: %s", printable(error))
        return False


class TwoNamespaces(Driver):
    """Writes through `current`, and finds and reads each block there or else through `old`."""

    def __init__(self, current: Driver, old: Driver) -> None:
        self._current, self._old = current, old

    def match(self, chain: Chain, run: range, timeout: float) -> Iterator[Sequence[int]]:
        return (places for _, places in self._locate(chain, run, time.monotonic() + timeout))

    def read(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        done, deadline = 0, time.monotonic() + timeout
        for driver, places in self._locate(replace(chain, windowed=False), run, deadline):
            part = replace(buffer, first=buffer.first + done)
            try:
                moved = driver.read(chain, places, part, _left(deadline))
            finally:
                buffer.suspect = part.suspect
            done += moved.count
            if moved.count < len(places):
                return Moved(done, moved.obstacle)
        return Moved(done, Status.OK if done == len(run) else Status.MISS)

    def write(self, chain: Chain, run: range, buffer: Buffer, timeout: float) -> Moved:
        return self._current.write(chain, run, buffer, timeout)

    def report(self, chain: Chain, end: int, on_device: bool) -> None:
        self._current.report(chain, end, on_device)

    def close(self) -> None:
        self._current.close()
        self._old.close()

    def _locate(self, chain: Chain, run: range, deadline: float) -> Iterator[tuple[Driver, range]]:
        """Yield the stored places in order, each run with its driver. A prompt may change namespace at any block."""
        start, misses, leading = run.start, 0, replace(chain, windowed=False)
        for driver in itertools.cycle((self._current, self._old)):
            if start == run.stop:
                return
            found = [*itertools.chain.from_iterable(driver.match(leading, range(start, run.stop), _left(deadline)))]
            yield from ((driver, places) for places in runs(found))
            start += len(found)
            misses = 1 if found else misses + 1  # the drivers that are known to lack the block at `start`
            if misses == 2:
                if not chain.windowed:
                    return
                start, misses = start + 1, 0


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("the deadline has passed")
    return seconds
