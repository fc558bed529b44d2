"""Makes the launch fail if a transfer process dies while it starts. FastDeploy would wait for it for ever."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import kvconnector as kvc
from kvconnector.backend import printable

_LOG = re.compile(r">\s*(\S+) 2>&1\s*$")
_ERROR = re.compile(r"[\w.]*(Error|Exception|Unavailable): ")


@contextmanager
def watching(module: ModuleType) -> Iterator[None]:
    """Track the processes that `module` starts in this context.

    Its `sleep` raises `ConfigError` once one has failed.
    """
    started: list[subprocess.Popen[Any]] = []
    launcher = threading.current_thread()

    def start(*arguments: Any, **keywords: Any) -> "subprocess.Popen[Any]":
        started.append(subprocess.Popen(*arguments, **keywords))
        return started[-1]

    def sleep(seconds: float) -> None:
        time.sleep(seconds)
        if threading.current_thread() is launcher and (failed := next((p for p in started if p.poll()), None)):
            _end(started)
            raise kvc.ConfigError(f"a cache process of FastDeploy ended as it started: {_reason(failed)}")

    names = vars(module)
    originals: dict[str, Any] = {name: names[name] for name in ("subprocess", "time") if name in names}
    names["subprocess"] = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    names["time"] = SimpleNamespace(**vars(time) | {"sleep": sleep})
    try:
        yield
    finally:
        names.update(originals)


def _end(processes: "list[subprocess.Popen[Any]]") -> None:
    """Kill each process's group. Each is a shell that leads its own session, and FastDeploy cannot end it yet."""
    for process in processes:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _reason(process: "subprocess.Popen[Any]") -> str:
    reason = f"exit status {process.returncode}"
    if not (log := _LOG.search(str(process.args))):
        return reason
    with suppress(OSError):
        lines = Path(log[1]).read_text(errors="replace").splitlines()
        reason = next(filter(_ERROR.match, reversed(lines)), reason)
    return f"{printable(reason)} (see {log[1]})"
