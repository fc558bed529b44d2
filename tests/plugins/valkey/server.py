"""Runs real Valkey servers on loopback, alone or as a cluster, and causes their faults."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import eventually, server_program

PASSWORD = "hunter2"
SLOTS = 16384


class Server:
    """One server. `client` is connected to it, over a Unix socket."""

    def __init__(self, folder, program, flags):
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._folder_handle = os.open(self.folder, os.O_PATH)  # gives the socket a path that is short enough
        self.socket = f"/proc/{os.getpid()}/fd/{self._folder_handle}/socket"
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis(unix_socket_path=self.socket, password=PASSWORD, retry=Retry(NoBackoff(), 1))
        self._command = [program, "--bind", "127.0.0.1", "--port", self.port, "--unixsocket", "socket", "--save", ""]
        self._command += ["--requirepass", PASSWORD, "--masterauth", PASSWORD, "--logfile", "log", *flags]
        self.process = None

    @property
    def environment(self):
        return {"VALKEY_URL": self.url}

    def start(self):
        """Start it, always on the same port. Its keys outlive `kill` only with the flags `--appendonly yes`."""
        self.process = subprocess.Popen(list(map(str, self._command)), cwd=self.folder, stdin=subprocess.DEVNULL)

        def answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with suppress(redis.ConnectionError):
                return self.client.ping()

        eventually(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def limit(self, room, policy="noeviction"):
        """Leave `room` more bytes of memory, or with None any amount."""
        self.client.config_set("maxmemory-policy", policy)
        self.client.config_set("maxmemory", 0 if room is None else max(1, self.client.info()["used_memory"] + room))

    def names(self):
        return sorted(name.decode() for name in self.client.keys("*"))

    def damage(self):
        """Change bytes in every value."""
        for name in self.names():
            self.client.setrange(name, 0, b"damage")

    def flush(self):
        self.client.flushall()

    def close(self):
        if self.process:
            self.kill()
        self.client.close()
        os.close(self._folder_handle)


class Cluster:
    """Primaries that share the slots evenly. A fault here is one of every node; each of `nodes` has the same faults."""

    def __init__(self, nodes):
        self.nodes, self.environment = nodes, nodes[0].environment
        for number, node in enumerate(nodes):
            first, end = (SLOTS * each // len(nodes) for each in (number, number + 1))
            _cluster(node, "ADDSLOTSRANGE", first, end - 1)
            _cluster(node, "SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(nodes):
            for other in nodes[:number]:
                _meet(node, other)
        self.wait_until_whole()

    def wait_until_whole(self):
        eventually(lambda: all(b"cluster_state:ok" in _cluster(node, "INFO") for node in self.nodes))

    def add_replica(self, replica, primary):
        """Make a new node follow `primary`, and wait until every node knows that."""
        for node in self.nodes:
            _meet(replica, node)
        eventually(lambda: _id(primary) in _cluster(replica, "NODES"))
        _cluster(replica, "REPLICATE", _id(primary))
        eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
        eventually(lambda: all(_cluster(node, "REPLICAS", _id(primary)) for node in self.nodes))

    @contextmanager
    def moving(self, slots, source, target):
        """Move `slots`. In the block they are on their way, and the function that it gets moves their keys."""

        def move_keys():
            for slot in slots:
                if names := _cluster(source, "GETKEYSINSLOT", slot, 1000):
                    source.client.migrate("127.0.0.1", target.port, names, 0, 60_000, auth=PASSWORD)

        for slot in slots:
            _cluster(target, "SETSLOT", slot, "IMPORTING", _id(source))
            _cluster(source, "SETSLOT", slot, "MIGRATING", _id(target))
        yield move_keys
        move_keys()
        for node in dict.fromkeys([target, source, *self.nodes]):
            for slot in slots:
                _cluster(node, "SETSLOT", slot, "NODE", _id(target))

    def start(self):
        self._on_every_node("start")
        self.wait_until_whole()

    def kill(self):
        self._on_every_node("kill")

    def pause(self):
        self._on_every_node("pause")

    def resume(self):
        self._on_every_node("resume")

    def limit(self, room, policy="noeviction"):
        self._on_every_node("limit", room and room // len(self.nodes), policy)

    def damage(self):
        self._on_every_node("damage")

    def flush(self):
        self._on_every_node("flush")

    def names(self):
        return sorted(name for node in self.nodes for name in node.names())

    def _on_every_node(self, method, *arguments):
        for node in self.nodes:
            getattr(node, method)(*arguments)


@contextmanager
def running(folder, *flags, nodes=1, program=None):
    """Yield a `Server` that was started with `flags`, or with several `nodes` a `Cluster` of them."""
    with ExitStack() as stack:
        if nodes > 1:
            folders = [Path(folder, f"node-{number}") for number in range(nodes)]
            yield Cluster([stack.enter_context(running(each, *node_flags(), *flags)) for each in folders])
            return
        server = Server(folder, program or server_program("valkey-server"), flags)
        stack.callback(server.close)
        server.start()
        yield server


def node_flags():
    return ["--cluster-enabled", "yes", "--cluster-port", free_port(), "--repl-diskless-sync-delay", 0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


def _id(node):
    return _cluster(node, "MYID")


def _meet(node, other):
    _cluster(node, "MEET", "127.0.0.1", other.port, other.client.config_get("cluster-port")["cluster-port"])
