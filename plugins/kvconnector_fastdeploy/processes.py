"""Ends the processes that a failed launch has started."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def children(pid: int) -> list[int]:
    """Return the ids of the processes whose parent is `pid`."""
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has just ended
            if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                found.append(int(status.parent.name))
    return found


def kill_trees(pids: Iterable[int]) -> None:
    """Kill `pids` and their descendants. Killing groups is not enough: FastDeploy and Paddle start new sessions."""
    found = list(pids)
    for pid in found:
        with suppress(OSError):
            # Python's tracker removes FastDeploy's shared memory once the others have ended, and then exits.
            if b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                continue
            os.kill(pid, signal.SIGSTOP)  # so that it starts no other child
            found += children(pid)
            os.kill(pid, signal.SIGKILL)
