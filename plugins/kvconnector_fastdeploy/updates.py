"""Detects, in a transfer process, that the engine has updated its weights."""

import functools
import logging
import sys
from typing import Any

logger = logging.getLogger("kvconnector")


class Updates:
    """Wraps the method with which the transfer process reads version.yaml, at its start and after each update.

    FastDeploy puts that version in its keys, but does not check that an update has changed it. `happened` says whether
    there has been an update, and `version_is_unique` whether no earlier weights had the present version.
    """

    def __init__(self) -> None:
        self.happened = False
        self.version_is_unique = True
        self._versions: set[str] = set()
        # The transfer process runs as a script, and creates the store from this class's constructor.
        manager: Any = getattr(sys.modules["__main__"], "CacheTransferManager", None)
        if read := getattr(manager, "_update_key_prefix", None):

            @functools.wraps(read)
            def read_and_notice(instance: Any) -> None:
                self.happened, self.version_is_unique = bool(self._versions), False
                read(instance)
                self._notice(instance.key_prefix)

            manager._update_key_prefix = read_and_notice

    def _notice(self, version: str) -> None:
        self.version_is_unique = version not in self._versions
        self._versions.add(version)
        if not self.version_is_unique:
            logger.warning(
                "the weights were updated under the version %r, which has stood for other weights, so the store is "
                "left alone until an update comes with a new version in version.yaml",
                version,
            )
