"""Starts and stops one process of child.py, which dies with this process however that ends."""

from __future__ import annotations

import importlib.util
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvconnector import ConfigError
from kvconnector.backend import printable
from kvconnector_mooncake import addresses, child
from kvconnector_mooncake.causes import Causes
from kvconnector_mooncake.settings import Setup

logger = logging.getLogger("kvconnector.mooncake")

_TO_IMPORT = 60.0
_INSTALL_CPU = "pip install 'mooncake-transfer-engine-non-cuda>=0.3.13'"

# Defaults for Mooncake's variables, which the user's own override.
TUNING = {
    "MC_TCP_SLICE_SIZE": str(1 << 20),  # 64 KiB costs a system call and a wake-up for each
    "MC_TCP_LANES_PER_PEER": "16",  # each connection moves one object in a round trip
}


def mooncake_folder() -> Path:
    """Return where Mooncake is installed, without importing it: that would start threads and take over signals."""
    spec = importlib.util.find_spec("mooncake")
    if spec is None or not spec.submodule_search_locations:
        raise ConfigError(
            "the mooncake backend needs Mooncake's client: run `pip install 'mooncake-transfer-engine>=0.3.13'`, "
            f"or without CUDA `{_INSTALL_CPU}`"
        )
    return Path(spec.submodule_search_locations[0])


def import_failure(error: str) -> ConfigError:
    """Return a `ConfigError` that says what to install, given the `error` from importing Mooncake."""
    if "libcuda" in error:
        remedy = f"without CUDA 12, run `pip uninstall -y mooncake-transfer-engine && {_INSTALL_CPU}`"
    elif ".so." in error:
        remedy = (
            "run `apt-get install -y libibverbs1 libnuma1 libcurl4`, "
            "or `dnf install -y libibverbs numactl-libs libcurl`"
        )
    else:
        remedy = (
            "run `pip install --force-reinstall --no-deps 'mooncake-transfer-engine>=0.3.13'`, "
            "with mooncake-transfer-engine-non-cuda in its place where there is no CUDA"
        )
    return ConfigError(f"Mooncake's client cannot be imported ({printable(error)}): {remedy}")


class Process:
    """A child started by `subprocess`. A client does not survive a fork, and daemons may not use multiprocessing."""

    def __init__(self, variables: Mapping[str, str], defaults: Mapping[str, str] | None = None) -> None:
        """`variables` override this process's environment, which overrides `defaults`."""
        self.ended = threading.Event()
        self.causes = Causes()
        self._is_joining = False
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_TO_IMPORT)
        started: Future[subprocess.Popen[bytes]] = Future()
        with theirs:
            arguments = (started, theirs.fileno(), {**TUNING, **(defaults or {}), **os.environ, **variables})
            threading.Thread(target=self._run, args=arguments, name="kvconnector-mooncake", daemon=True).start()
            self.popen = started.result()

    def become(self, command: list[str]) -> None:
        """Replace the child with the program `command`, which still dies with this process."""
        child.send(self._control, {"command": command})

    def set_up(self, setup: Setup, seconds: float, replication: Mapping[str, Any] | None = None) -> None:
        """Have the process join the cluster within `seconds`, not counting its own start.

        `replication` has the attributes of the `ReplicateConfig` for its puts. Raises `ConfigError` if Mooncake rejects
        a setting, and `OSError` for any other failure.
        """
        host, port = addresses.split(name := setup.arguments["local_hostname"])
        orders = {
            "path": list(map(str, sys.path)),
            "setup": setup.arguments,
            "host": host if port else name,
            "piece_bytes": setup.piece_bytes,
            "replication": replication or {},
        }
        self._is_joining = True
        try:
            child.send(self._control, orders)
            if error := child.receive(self._control)[0].get("import_error"):
                raise import_failure(error)
            self._control.settimeout(seconds)
            child.send(self._control, {})
            code = child.receive(self._control)[0]["code"]
        except TimeoutError:
            raise self._explain(TimeoutError, setup, f"did not finish in {seconds:g} s") from None
        except OSError:
            code = "a crash"
        if code:
            self.stop()  # which also reads its log to the end
            raise self._explain(OSError, setup, f"failed with {code}")
        self._is_joining = False
        self._control.setblocking(False)

    def new_link(self) -> socket.socket:
        """Return a new socket to the child, which serves it on a separate thread."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                child.send_descriptor(self._control, theirs.fileno())
            except OSError:
                ours.close()
                raise
        return ours

    def stop(self, grace: float = 0.0) -> None:
        """Give the process `grace` seconds to leave the cluster cleanly, and then kill it."""
        if grace:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)  # unlike `close`, works even if a fork holds a copy
            self.ended.wait(grace)
        self.popen.kill()
        self.ended.wait(5.0)

    def _explain(self, kind: type[OSError], setup: Setup, outcome: str) -> Exception:
        if not (blame := self.causes.blame):
            return kind(f"joining the Mooncake master at {setup.master} {outcome}: {self.causes.line}")
        setting = f"{blame.setting}={printable(str(setup.arguments[blame.argument]))}"
        message = f"Mooncake's client did not start with {setting} ({self.causes.line}): {blame.remedy}"
        return ConfigError(message) if blame.is_final else kind(message)

    def _run(self, started: Future[subprocess.Popen[bytes]], descriptor: int, variables: Mapping[str, str]) -> None:
        """The kernel kills the child when the thread that started it ends, so this one stays, and reads its log."""
        try:
            with self._control, self._spawn(descriptor, variables) as popen:
                started.set_result(popen)
                for line in popen.stdout or ():
                    self.causes.read(text := printable(line.decode(errors="replace").strip()))
                    logger.debug("%s", text)
                    if self._is_joining and self.causes.blame and self.causes.blame.is_final:
                        popen.kill()  # Mooncake would try 20 times
        except (OSError, ValueError) as error:
            if not started.done():
                started.set_exception(error)
        finally:
            self.ended.set()

    @staticmethod
    def _spawn(descriptor: int, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, child.__file__, str(os.getpid()), str(descriptor)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[descriptor],
            env=variables,
            start_new_session=True,  # Ctrl-C is for the parent, which may still have saves to finish
        )
