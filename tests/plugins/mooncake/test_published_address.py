"""What a holder tells other machines to dial, on a machine with two networks. Nothing is sent to those addresses."""

import ctypes
import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from kvconnector.settings import Settings
from kvconnector_mooncake import addresses, this_host, throwaway_cluster
from kvconnector_mooncake.process import Process
from kvconnector_mooncake.settings import MooncakeSettings
from tests.plugins.mooncake.conftest import CLONE_NEWNET
from tests.plugins.mooncake.engine_settings import give

FIRST, SECOND, FOREIGN = "192.0.2.7", "198.51.100.7", "203.0.113.9"
METADATA = "http://127.0.0.1:8080/metadata"
OWN_CLIENT = f"""
import sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
print(client.setup("localhost", "{METADATA}", 16 << 20, 0, "tcp", "", sys.argv[1]), flush=True)
sys.stdin.read()
"""


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture
def loopback_only():
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            ip("link set lo up")
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def two_networks(loopback_only):
    for number, address in enumerate((FIRST, SECOND)):
        ip(f"link add eth{number} type veth peer name end{number}", f"address add {address}/24 dev eth{number}")
        ip(f"link set eth{number} up", f"link set end{number} up")
    ip("route add default dev eth1")
    # The kernel marks a link as running a moment after it is set up.
    while subprocess.check_output(["ip", "-brief", "link"], text=True).count(" UP ") < 4:
        time.sleep(0.01)


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", int(port), timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def test_with_a_metadata_server_a_holder_publishes_what_mooncakes_own_client_does(two_networks, monkeypatch, tmp_path):
    flags = ["--enable_http_metadata_server=true", "--http_metadata_server_port=8080"]
    with throwaway_cluster("16MB", master_flags=flags) as cluster, ExitStack() as stack:
        master, port = (cluster.environment[f"MOONCAKE_MASTER{end}"] for end in ("", "_METRICS_PORT"))
        seen = set(get(port, "/get_all_segments").split())

        def newly_published():
            (name,) = set(get(port, "/get_all_segments").split()) - seen
            seen.add(name)
            return json.loads(get(8080, "/metadata?key=" + quote(f"mooncake/ram/{name}", safe="")))["tcp_data_host"]

        command = [sys.executable, "-c", OWN_CLIENT, master]
        own = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        stack.callback(own.kill)
        assert own.stdout.readline().strip() == "0"
        assert newly_published() == FIRST
        for name, expected in {"localhost": FIRST, "": FIRST, "node1": FIRST, SECOND: SECOND}.items():
            file = {"master_server_address": master, "metadata_server": METADATA, "protocol": "tcp"}
            give(monkeypatch, {}, file | {"local_hostname": name}, tmp_path / "mooncake.json")
            setup = MooncakeSettings.read(Settings.load()).setup(16 << 20)
            stack.callback((holder := Process(setup.variables)).stop)
            holder.set_up(setup, 120)
            assert newly_published() == expected, name


@pytest.mark.parametrize(
    ("named", "route", "peer_to_peer", "with_a_server"),
    [
        ("localhost", "127.0.0.1", "localhost", None),
        ("localhost:12345", SECOND, SECOND, None),
        ("0.0.0.0", SECOND, SECOND, None),
        ("127.0.0.1", SECOND, "127.0.0.1", None),
        (FOREIGN, SECOND, FOREIGN, None),
        (FIRST, SECOND, FIRST, FIRST),
        (None, SECOND, SECOND, SECOND),
    ],
)
def test_the_address_for_each_kind_of_name(two_networks, named, route, peer_to_peer, with_a_server):
    assert this_host.choose(named, route, is_peer_to_peer=True, avoid_loopback=False).name == peer_to_peer
    assert this_host.choose(named, route, is_peer_to_peer=False, avoid_loopback=False).published == with_a_server


def test_a_machine_with_loopback_alone_publishes_that(loopback_only):
    assert this_host.choose("node1", "127.0.0.1", is_peer_to_peer=False, avoid_loopback=True).published == "127.0.0.1"


@pytest.mark.parametrize(
    ("engine", "named", "host"),
    [
        ("vllm", "", SECOND),
        ("vllm", "localhost", SECOND),
        ("vllm", FOREIGN, SECOND),
        ("vllm", FIRST, FIRST),
        ("fastdeploy", "", SECOND),
        (None, "", "127.0.0.1"),
    ],
)
def test_an_engine_on_the_masters_machine_can_be_reached(two_networks, monkeypatch, tmp_path, engine, named, host):
    monkeypatch.setattr(addresses, "probe", lambda *_: "127.0.0.1")
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    file = dict.fromkeys(("master_server_address", "master_server_addr"), "127.0.0.1:50051") | {"local_hostname": named}
    give(monkeypatch, {}, file, tmp_path / "mooncake.json")
    assert MooncakeSettings.read(Settings.load(engine=engine)).setup(1).arguments["local_hostname"] == host
