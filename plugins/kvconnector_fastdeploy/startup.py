"""Makes the launch fail if a transfer process or a worker ends while it starts. FastDeploy may wait for it for ever."""

import re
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
from kvconnector_fastdeploy.processes import kill_trees

_OUTPUT = re.compile(r" 2?(?P<mode>>>?)\s*(?P<file>[^\s&>]+)( 2>&1)?\s*$")
_WORKER_LOGS = re.compile(r"paddle\.distributed\.launch +--log_dir (\S+)")
_ERROR = re.compile(r"[\w.]*(Error|Exception|Unavailable): ")
_TAIL_BYTES = 1 << 20

_launch = threading.local()  # `started` exists in a thread while it launches


class _Started:
    """A process that FastDeploy started through a shell, and the log files that its command names."""

    def __init__(self, command: Any, *arguments: Any, **keywords: Any) -> None:
        self._output, self._workers = _OUTPUT.search(str(command)), _WORKER_LOGS.search(str(command))
        # A log that is appended to may hold the error of an earlier launch.
        self._old_sizes = {log: log.stat().st_size for log in self._logs() if log.exists()}
        if self._output and self._output["mode"] == ">":
            self._old_sizes.pop(Path(self._output["file"]), None)
        self.process = subprocess.Popen(command, *arguments, **keywords)

    def failure(self) -> kvc.ConfigError:
        """Return the error that says why the process has ended."""
        ended = f"a {'worker' if self._workers else 'cache process'} of FastDeploy ended as it started"
        for log in (logs := self._logs()):
            with suppress(OSError), log.open("rb") as file:
                file.seek(max(self._old_sizes.get(log, 0), log.stat().st_size - _TAIL_BYTES))
                lines = file.read().decode(errors="replace").splitlines()
                if reason := next(filter(_ERROR.match, reversed(lines)), None):
                    return kvc.ConfigError(f"{ended}: {printable(reason)} (see {log})")
        return kvc.ConfigError(f"{ended}: exit status {self.process.returncode}{f' (see {logs[0]})' if logs else ''}")

    def _logs(self) -> list[Path]:
        logs = sorted(Path(self._workers[1]).glob("workerlog.*")) if self._workers else []
        return [*logs, Path(self._output["file"])] if self._output else logs


@contextmanager
def watching(module: ModuleType) -> Iterator[None]:
    """Track the processes that `module` starts on this thread, together with those of any enclosing context.

    Its `sleep` raises `ConfigError` once one has ended. On any error, the others are killed.
    """
    is_outermost = not hasattr(_launch, "started")
    started: list[_Started] = vars(_launch).setdefault("started", [])
    names = vars(module)
    originals: dict[str, Any] = {name: names[name] for name in ("subprocess", "time") if name in names}
    names["subprocess"] = SimpleNamespace(**vars(subprocess) | {"Popen": _start})
    names["time"] = SimpleNamespace(**vars(time) | {"sleep": _sleep})
    try:
        yield
    except Exception:
        kill_trees([each.process.pid for each in started if each.process.poll() is None])
        raise
    finally:
        names.update(originals)
        if is_outermost:
            del _launch.started


def check() -> None:
    """Raise `ConfigError` if a process of this thread's launch has ended, with whatever exit status."""
    for each in getattr(_launch, "started", ()):
        if each.process.poll() is not None:
            raise each.failure()


def _start(*arguments: Any, **keywords: Any) -> "subprocess.Popen[Any]":
    started = _Started(*arguments, **keywords)
    getattr(_launch, "started", []).append(started)
    return started.process


def _sleep(seconds: float) -> None:
    time.sleep(seconds)
    check()
