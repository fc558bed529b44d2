"""Marks packs as used, by setting their modification times to the file system's present."""

import os
import time
from collections.abc import Sequence

from kvconnector_files import packs
from kvconnector_files.errors import DENIED, GONE, ignoring

_LONGEST_TICK = 0.02  # seconds
_SECOND = 10**9


def renew(root: int, groups: Sequence[Sequence[str]], seconds: float) -> None:
    """Give each group a later time than the one before, unless the file system keeps only whole seconds."""
    began, previous = time.monotonic(), None
    for group in groups:
        # A file system's clock moves in ticks. But the heads come last, so waiting must leave time for them.
        patient_until, latest = min(time.monotonic() + _LONGEST_TICK, began + seconds / 2), previous
        for name in group:
            with ignoring(*GONE, *DENIED):
                while (latest := _touch(root, name)) == previous and latest % _SECOND:
                    if time.monotonic() > patient_until:
                        break
                    time.sleep(0.001)
        previous = latest


def _touch(root: int, name: str) -> int:
    path = packs.path_of(name)
    os.utime(path, dir_fd=root, follow_symlinks=False)  # given no time, NFS takes the server's, and any member may ask
    return os.stat(path, dir_fd=root, follow_symlinks=False).st_mtime_ns
