"""Sends kvconnector's log lines to FastDeploy's own handlers."""

import logging
from types import ModuleType

from kvconnector.engine import log_through

MODULE = "fastdeploy.utils"


def use_console_logger(utils: ModuleType) -> None:
    """Give the "kvconnector" logger the handlers and level of FastDeploy's console logger, unless it has its own."""
    ours, theirs = logging.getLogger("kvconnector"), utils.console_logger
    if not ours.handlers:
        ours.handlers = list(theirs.handlers)
        log_through(theirs)
        ours.propagate = False  # the root logger writes to the console too
