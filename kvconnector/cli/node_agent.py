"""Implements `kvconnector node-agent`, which allocates a machine's `local` store and serves its metrics."""

import logging
import queue
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from kvconnector.backend import Backend
from kvconnector.base.errors import ConfigError
from kvconnector.connector import connect
from kvconnector.diagnose.stores import open_backend
from kvconnector.keys.identity import ModelIdentity
from kvconnector.memory.cache import PagedCache
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger

_ROUND_SECONDS = 1.0
# After a wipe, the folder may still be being deleted, and an engine keeps the old arena's memory for about a second.
_PATIENT_ROUNDS = 5


def node_agent() -> None:
    """Create this machine's local store, allocate its DRAM, and serve its metrics until stopped.

    The memory then counts against this process's container, and not against an engine's. Engines work without it.
    """
    settings = Settings.load(backend="local")
    if (size := settings.dram_size) is None:
        raise ConfigError("KVC_DRAM_SIZE is not set: set it to the memory that the node agent is to allocate")
    stop = _Stop()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    memory = np.zeros(1, np.uint8)
    layout = PagedCache.from_addresses([(memory.ctypes.data, 1, 1)], 1, num_blocks=1, dtype="uint8").layout
    with _each_line_once():
        # `connect` opens the metrics' port. It comes second, so that a probe of the port tells when this is done.
        with open_backend("local", settings) as first, suppress(OSError):  # `_watch` meets the error again
            _allocate(first.unguarded(), size, stop)
        # With a layout alone it never writes back, so no engine's blocks wait for this process.
        connector = connect(ModelIdentity("node agent"), layout, backend="local")
    with connector:
        _watch(connector._session.operations.tiers[0].unguarded(), size, stop)


@contextmanager
def _each_line_once() -> Iterator[None]:
    """Keep a store that is opened twice from logging its warnings twice."""
    logged: Counter[str] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        logged[line := record.getMessage()] += 1
        return logged[line] == 1

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


class _Stop:
    """Notes SIGTERM and SIGINT. A container's first process ignores them unless it has a handler."""

    def __init__(self) -> None:
        self.is_asked = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # an Event's lock is not safe in a signal handler
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._ask)

    def sleep(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._wake.get(timeout=seconds)

    def _ask(self, *_: object) -> None:
        self.is_asked = True
        self._wake.put(None)


def _allocate(backend: Backend, size: int, stop: _Stop) -> str | None:
    """Grow the DRAM tier to `size`, or return why there is no room. Raises `OSError` if the tier is down."""
    while size and not stop.is_asked:
        if (progress := backend._preallocate(size)) is not True:
            return progress or None
    return None


def _watch(backend: Backend, size: int, stop: _Stop) -> None:
    """Allocate again whatever the store loses. Raises `OSError` if the DRAM tier stays down.

    That ends the container, and its next start mounts the folder again, which nothing else can do for a deleted one.
    """
    rounds_short = rounds_down = 0
    while not stop.is_asked:
        try:
            lack_of_room = _allocate(backend, size, stop)
        except OSError:
            if (rounds_down := rounds_down + 1) == _PATIENT_ROUNDS:
                raise
        else:
            rounds_down, rounds_short = 0, rounds_short + 1 if lack_of_room else 0
            if rounds_short == _PATIENT_ROUNDS:
                logger.warning("%s", lack_of_room)
        stop.sleep(_ROUND_SECONDS)
