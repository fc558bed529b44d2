"""Sends kvconnector's log through an engine's own logger, with each start-up line once for all of its processes."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvconnector.telemetry.logs import logger

_STANDARD_ERROR = 2


class _EngineFilter(logging.Filter):
    """Marks each line as kvconnector's, and drops a start-up line that this process or a sibling has logged."""

    def __init__(self) -> None:
        super().__init__()
        self.connecting: list[None] = []  # an item for each `connect` in progress
        self.has_connected = False
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno > logging.DEBUG and (self.connecting or not self.has_connected):
            topic = getattr(record, "topic", None) or record.getMessage()
            if topic in self._said or not _is_first_to_say(topic):
                return False
            self._said.add(topic)
        if not str(record.msg).startswith("kvconnector"):
            record.msg = f"kvconnector: {record.msg}"
        return True


_filter = _EngineFilter()


def log_through(engine_logger: logging.Logger) -> None:
    """Give kvconnector's log lines the level, the format and the destination of `engine_logger`.

    Call it in each of the engine's processes, before `connect`. A line that several of them would log at start-up is
    then logged by the first alone, if they share standard error and a process group.
    """
    logger.parent = engine_logger
    logger.setLevel(logger.level)  # makes every logger look up its level again
    logger.addFilter(_filter)


@contextmanager
def starting_up() -> Iterator[None]:
    _filter.connecting.append(None)
    try:
        yield
    finally:
        _filter.has_connected = True
        _filter.connecting.pop()


def _is_first_to_say(topic: str) -> bool:
    """Lock one byte of standard error, far past any text, which stands for `topic` until this process ends."""
    digest = hashlib.sha256(f"{os.getpgrp()} {topic}".encode(errors="replace")).digest()
    try:
        fcntl.lockf(_STANDARD_ERROR, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, (1 << 62) + int.from_bytes(digest[:7], "little"))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
