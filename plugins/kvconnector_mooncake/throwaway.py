"""Runs a temporary Mooncake Store on loopback, for tests, examples and a first try."""

import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from kvconnector import BackendUnavailable
from kvconnector.settings import parse_size
from kvconnector_mooncake import addresses
from kvconnector_mooncake.process import Process, import_failure, mooncake_folder
from kvconnector_mooncake.settings import MooncakeSettings

_HOST = "127.0.0.1"
_TO_START = 60.0


class Cluster:
    """A running store.

    `master` is the master's process, and `holder` the process that holds the pool's memory. `environment` has the
    variables that point a connector at them.
    """

    master: "subprocess.Popen[bytes]"
    holder: "subprocess.Popen[bytes]"

    def __init__(self, segment_bytes: int, master_flags: Sequence[str]) -> None:
        self._segment_bytes, self._flags = segment_bytes, master_flags
        self._processes: dict[str, Process] = {}
        with socket.create_server((_HOST, 0)) as first, socket.create_server((_HOST, 0)) as second:
            self._port, self._metrics_port = first.getsockname()[1], second.getsockname()[1]
        self.environment = {
            "MOONCAKE_MASTER": addresses.join(_HOST, self._port),
            "MOONCAKE_MASTER_METRICS_HOST": _HOST,
            "MOONCAKE_MASTER_METRICS_PORT": str(self._metrics_port),
            "MOONCAKE_METADATA_SERVER": addresses.PEER_TO_PEER,
            "MOONCAKE_PROTOCOL": "tcp",
            "MOONCAKE_LOCAL_HOSTNAME": _HOST,
            "MOONCAKE_GLOBAL_SEGMENT_SIZE": "0",
        }

    def restart_master(self) -> None:
        """Kill the master if it is running, and start a new one, which knows no block, at the same address."""
        flags = {
            "rpc_address": _HOST,
            "rpc_port": self._port,
            "metrics_host": _HOST,
            "metrics_port": self._metrics_port,
        }
        command = [str(mooncake_folder() / "mooncake_master"), "--rpc_thread_num=2"]
        process = self._replace("master", {})
        process.become([*command, *(f"--{name}={value}" for name, value in flags.items()), *self._flags])
        self.master, deadline = process.popen, time.monotonic() + _TO_START
        while not process.ended.wait(0.02) and time.monotonic() < deadline:
            with suppress(OSError):
                for port in (self._port, self._metrics_port):
                    socket.create_connection((_HOST, port), 1.0).close()
                return
        if "shared libraries" in process.causes.line:
            raise import_failure(process.causes.line)
        raise BackendUnavailable(f"mooncake_master did not start: {process.causes.line}")

    def restart_holder(self) -> None:
        """Kill the holder if it is running, and start a new one with an empty segment."""
        master = self.environment["MOONCAKE_MASTER"]
        setup = MooncakeSettings.model_construct(master=master, protocol="tcp").setup(self._segment_bytes)
        process = self._replace("holder", setup.variables | {"MC_TCP_BIND_ADDRESS": _HOST})
        self.holder = process.popen
        process.set_up(setup, _TO_START)

    def _replace(self, role: str, variables: dict[str, str]) -> Process:
        if role in self._processes:
            self._processes[role].stop()
        self._processes[role] = Process(variables)
        return self._processes[role]

    def _stop(self) -> None:
        for process in self._processes.values():
            process.stop()


@contextmanager
def throwaway_cluster(segment_size: int | str = "2GB", *, master_flags: Sequence[str] = ()) -> Iterator[Cluster]:
    """Run `mooncake_master` with `master_flags`, and a process that holds the pool, and yield their `Cluster`.

    The pool has `segment_size` of memory, which is allocated as it fills. Both processes end with the `with` block, or
    with this process. Raises `ConfigError` if Mooncake is not installed, and `OSError` if it does not start.
    """
    cluster = Cluster(parse_size(segment_size), master_flags)
    try:
        cluster.restart_master()
        cluster.restart_holder()
        yield cluster
    finally:
        cluster._stop()
