"""Turns an error in a query into a miss, because FastDeploy would wait for ever on a task that raised."""

import functools
import logging
import time
from collections.abc import Callable
from typing import ParamSpec

from kvconnector.backend import printable

logger = logging.getLogger("kvconnector")

_P = ParamSpec("_P")
_QUIET_SECONDS = 60


def never_raises(query: Callable[_P, int]) -> Callable[_P, int]:
    """Wrap `query` so that it returns 0 instead of raising, and logs a warning at most once a minute."""
    quiet_until = 0.0

    @functools.wraps(query)
    def guarded(*arguments: _P.args, **keywords: _P.kwargs) -> int:
        nonlocal quiet_until
        try:
            return query(*arguments, **keywords)
        except Exception as error:  # noqa: BLE001 - the boundary to FastDeploy
            if time.monotonic() >= quiet_until:
                quiet_until = time.monotonic() + _QUIET_SECONDS
                logger.warning("a query failed and counts as a miss: %s: %s", type(error).__name__, printable(error))
            return 0

    return guarded
