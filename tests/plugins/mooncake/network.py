"""Hosts in network namespaces of their own, on one bridge, and Mooncake's programs and engines to run on them."""

import ast
import itertools
import os
import subprocess
from contextlib import ExitStack

from kvconnector_mooncake.process import mooncake_folder
from tests.support import eventually, spawn

AGENT = """
    import urllib.request
    def page(url):
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).read().decode()
        except OSError:
            return ""
    def refusal(call):
        try:
            call()
        except kvc.ConfigError as error:
            return str(error)
    raise_time_floors()
    for line in sys.stdin:
        print(repr(eval(line)))
"""


class Network(ExitStack):
    """Needs no root, as all hosts are in one new user namespace. Everything ends with the `with` block."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._numbers = folder, itertools.count(1)

    def __enter__(self):
        super().__enter__()
        _, self._switch = self._new_namespace(["unshare", "--user", "--map-root-user"])
        _ip(self._switch, "link add switch type bridge", "link set switch up")
        return self

    def add_host(self):
        number = next(self._numbers)
        pid, launcher = self._new_namespace([*self._switch, "unshare"])
        host, port = Host(self, f"10.77.0.{number}", launcher), f"port{number}"
        _ip(self._switch, f"link add {port} type veth peer name eth0 netns {pid}", f"link set {port} master switch up")
        _ip(launcher, "link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    def adopt(self, process):
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _new_namespace(self, unshare):
        command = [*unshare, "--net", "sh", "-c", "echo; read _"]
        keeper = self.adopt(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert keeper.stdout.readline(), "no network namespace can be made"
        return keeper.pid, ["nsenter", f"--target={keeper.pid}", "--user", "--net", "--preserve-credentials"]


class Host:
    def __init__(self, network, address, launcher):
        self.network, self.address, self.launcher = network, address, launcher

    def start(self, program, *flags):
        with open(self.network.folder / f"{self.address}-{os.path.basename(program)}.log", "a") as log:
            command = [*self.launcher, program, *flags]
            return self.network.adopt(subprocess.Popen(command, stdout=log, stderr=log, env=_environment()))

    def start_master(self, *flags):
        listen = [f"--rpc_address={self.address}", f"--metrics_host={self.address}", "--rpc_port=50051"]
        return self.start(mooncake_folder() / "mooncake_master", *listen, "--rpc_thread_num=2", *flags)

    def start_holder(self, master, metadata, size):
        """Its name has a fixed port, as in a deployment that restarts it."""
        where = [f"--master_server_address={master}", f"--metadata_server={metadata}", f"--host={self.address}:12400"]
        return self.start(
            mooncake_folder() / "mooncake_client", *where, "--protocol=tcp", f"--global_segment_size={size}"
        )

    def start_etcd(self):
        url = f"http://{self.address}:2379"
        flags = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        return self.start("etcd", f"--data-dir={self.network.folder}/etcd", *flags)

    def start_agent(self, **variables):
        return Agent(self.network.adopt(spawn(AGENT, launcher=self.launcher, env=_environment() | variables)))

    def set_link(self, state):
        _ip(self.launcher, f"link set eth0 {state}")


class Agent:
    """A Python process on a host, which has the names of `tests.support`, `page(url)` and `refusal(call)`."""

    def __init__(self, process):
        self.process = process

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the agent ended on {expression}"
        return ast.literal_eval(answer)

    def page(self, url):
        return eventually(lambda: self.ask(f"page({url!r})"))

    def connect(self, piece_bytes=4096):
        self.ask(f"bool(connector := (engine := Engine(piece_bytes={piece_bytes})).connect())")
        return self

    def save(self, blocks, name=0):
        return self.ask(f"(done := engine.save(connector, chain({blocks}, {name}))).blocks, done.reason")

    def load(self, blocks, name=0):
        """Every byte that the load vouches for is compared."""
        return self.ask(f"(done := engine.load(connector, chain({blocks}, {name}))).blocks, done.reason")

    def metric(self, name, **labels):
        return self.ask(f"metric(connector, {name!r}, backend='mooncake', **{labels})")


def _environment():
    return {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}


def _ip(launcher, *commands):
    subprocess.run([*launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
