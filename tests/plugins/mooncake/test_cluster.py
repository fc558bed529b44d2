"""A master, three `mooncake_client` holders and two engines, each in a network namespace of its own."""

import json
from collections import Counter

import pytest

from kvconnector.keyvalue.objects import name_prefix
from tests.plugins.mooncake.network import Network
from tests.plugins.mooncake.support import children, kill
from tests.support import eventually

HIT, MISS = (1, None), (0, "miss")
NAMES = range(100, 140)  # of one-block chains: enough that each holder has some


class Deployment:
    def __init__(self, network, metadata, *flags, masters=1, size="64MB"):
        self.network, self.size = network, size
        self.servers = network.add_host()
        self.observer = self.servers.start_agent()
        here = self.servers.address
        self.metadata = {"http": f"http://{here}:8080/metadata", "etcd": f"etcd://{here}:2379"}.get(metadata, metadata)
        if metadata == "etcd" or masters > 1:
            self.servers.start_etcd()
            eventually(lambda: "true" in self.observer.page(f"http://{here}:2379/health"))
        if masters > 1:
            self.master, flags = f"etcd://{here}:2379", (*flags, "--enable_ha=true", f"--etcd_endpoints={here}:2379")
        else:
            self.master, flags = f"{here}:50051", (*flags, f"--enable_http_metadata_server={metadata == 'http'}")
        self.leader, self.flags = self.servers, flags
        self.leader_process = self.leader.start_master(*flags)
        eventually(lambda: json.loads(self.admin("health"))["service_ready"])
        self.hosts = [network.add_host() for _ in range(3)]
        self.holders = [self.start_holder(host) for host in self.hosts]
        self.await_segments(3)

    def start_holder(self, host):
        return host.start_holder(self.master, self.metadata, self.size)

    def engine(self, host=None, **variables):
        settings = {
            "KVC_BACKEND": "mooncake",
            "KVC_TIMEOUT": "60",
            "MOONCAKE_MASTER": self.master,
            "MOONCAKE_METADATA_SERVER": self.metadata,
            "MOONCAKE_PROTOCOL": "tcp",
            "MOONCAKE_GLOBAL_SEGMENT_SIZE": "0",
        }
        return (host or self.network.add_host()).start_agent(**settings | variables)

    def admin(self, path):
        return self.observer.page(f"http://{self.leader.address}:9003/{path}")

    def await_segments(self, count):
        url = f"http://{self.leader.address}:9003/get_all_segments"
        eventually(lambda: len(self.observer.ask(f"page({url!r})").split()) == count)

    def placements(self):
        """For each block of the default size, the hosts that have it in memory."""
        found = json.loads(self.admin("batch_query_keys?keys=" + ",".join(self.admin("get_all_keys").split())))
        replicas = [entry.get("values") or () for entry in found["data"].values()]
        hosts = [
            [one["transport_endpoint_"].split(":")[0] for one in some if one["size_"] == 16400] for some in replicas
        ]
        return [some for some in hosts if some]

    def blocks_on(self, host):
        return sum(host.address in hosts for hosts in self.placements())


@pytest.fixture
def network(store, tmp_path):
    with Network(tmp_path) as network:
        yield network


def save_all(engine):
    assert [engine.save(1, name) for name in NAMES] == [HIT] * len(NAMES)


def load_all(engine):
    return Counter(engine.load(1, name) for name in NAMES)


@pytest.mark.parametrize("metadata", ["P2PHANDSHAKE", "http", "etcd"])
def test_a_killed_holder_costs_only_its_own_blocks(network, metadata):
    cluster = Deployment(network, metadata, "--client_ttl=600")
    writer, reader = cluster.engine().connect(), cluster.engine().connect()
    clients = children(writer.process.pid), children(reader.process.pid)
    save_all(writer)
    assert load_all(reader) == {HIT: len(NAMES)}
    lost = cluster.blocks_on(cluster.hosts[0])
    kill(cluster.holders[0])
    assert load_all(reader) == {HIT: len(NAMES) - lost, MISS: lost}
    assert writer.save(40) == reader.load(40) == (40, None)
    assert reader.metric("backend_faults_total", kind="holder") >= 1
    assert (children(writer.process.pid), children(reader.process.pid)) == clients


def test_a_holder_that_drops_off_the_network_costs_only_its_own_blocks(network):
    cluster = Deployment(network, "P2PHANDSHAKE", "--client_ttl=600")
    writer, reader = cluster.engine().connect(), cluster.engine(KVC_TIMEOUT="8").connect()
    save_all(writer)
    lost = cluster.blocks_on(cluster.hosts[0])
    assert writer.save(40) == reader.load(40) == (40, None)
    cluster.hosts[0].set_link("down")
    assert reader.load(40)[1] == "miss"
    assert load_all(reader) == {HIT: len(NAMES) - lost, MISS: lost}
    assert reader.metric("breaker_open") == 0


def test_with_two_replicas_a_killed_holder_costs_no_block_once_the_master_has_dropped_it(network):
    cluster = Deployment(network, "http", "--client_ttl=4")
    (file := network.folder / "mooncake.json").write_text(
        json.dumps({"replica_num": 2, "preferred_segment": f"{cluster.hosts[0].address}:12400", "with_soft_pin": True})
    )
    writer, reader = cluster.engine(MOONCAKE_CONFIG_PATH=str(file)).connect(), cluster.engine().connect()
    save_all(writer)
    assert [len(set(hosts)) for hosts in cluster.placements()] == [2] * len(NAMES)
    assert cluster.blocks_on(cluster.hosts[0]) == len(NAMES)
    kill(cluster.holders[0])
    assert writer.save(20) == reader.load(20) == (20, None)
    eventually(lambda: load_all(reader) == {HIT: len(NAMES)})


@pytest.mark.parametrize("metadata", ["http", "etcd"])
def test_an_engine_that_was_killed_starts_again_on_its_fixed_port_and_others_reach_its_memory(network, metadata):
    cluster, host = Deployment(network, metadata, "--client_ttl=4"), network.add_host()
    fixed = {"MOONCAKE_LOCAL_HOSTNAME": f"{host.address}:12345", "MOONCAKE_GLOBAL_SEGMENT_SIZE": "64MB"}
    first, other = cluster.engine(host, **fixed).connect(), cluster.engine().connect()
    assert f"{host.address}:12345" in cluster.admin("get_all_segments").split()
    save_all(other)
    assert cluster.blocks_on(host)
    kill(first.process)
    second, sibling = (cluster.engine(host, **fixed).connect() for _ in range(2))  # two ranks with one file
    eventually(lambda: not cluster.blocks_on(host))
    cluster.await_segments(5)
    assert second.save(60) == sibling.load(60) == (60, None)
    assert cluster.blocks_on(host)
    eventually(lambda: other.load(60) == (60, None))


def test_a_tenant_at_its_quota_keeps_its_hits_and_hinders_no_other(network, tmp_path):
    policy = tmp_path / "tenants.yaml"
    policy.write_text("version: 1\ntenants:\n  - {name: small, quota: 12MB}\n  - {name: large, quota: 128MB}\n")
    quotas = ["--enable_multi_tenants=true", "--tenant_quota_connector_type=file"]
    flags = [*quotas, f"--tenant_quota_connector_uri={policy}", "--default_kv_lease_ttl=600000"]
    cluster = Deployment(network, "P2PHANDSHAKE", *flags)
    small, large = (cluster.engine(MOONCAKE_TENANT_ID=name).connect(256 << 10) for name in ("small", "large"))
    client = children(small.process.pid)
    stored, reason = small.save(40)
    # 11 fit, but the master may refuse one of them while another batch is in flight.
    assert (stored, reason) in ((10, "full"), (11, "full"))
    assert [small.save(2, name)[1] for name in range(1, 6)] == ["full"] * 5
    assert small.load(40) == (stored, "miss")
    assert large.save(40) == large.load(40) == (40, None)
    assert (small.metric("breaker_open"), children(small.process.pid)) == (0, client)
    stranger = cluster.engine(MOONCAKE_TENANT_ID="unknown")
    assert "MOONCAKE_TENANT_ID" in stranger.ask("refusal(Engine().connect)")


def test_engines_follow_a_failover_between_masters_behind_etcd(network):
    cluster = Deployment(network, "P2PHANDSHAKE", masters=2)
    standby = network.add_host()
    standby.start_master(*cluster.flags)
    writer, reader = cluster.engine().connect(), cluster.engine().connect()
    assert writer.save(8) == reader.load(8) == (8, None)
    kill(cluster.leader_process)
    cluster.leader = standby
    cluster.await_segments(3)
    eventually(lambda: writer.save(8) == reader.load(8) == (8, None))
    assert len(cluster.placements()) == 8
    assert cluster.engine().connect().load(8) == (8, None)


def test_with_root_fs_dir_blocks_outlive_all_holders_and_clear_removes_their_files(network, tmp_path):
    (kept := tmp_path / "kept").mkdir()
    cluster = Deployment(network, "http", f"--root_fs_dir={kept}", "--client_ttl=4")
    writer, reader = (cluster.engine().connect(256 << 10) for _ in range(2))
    other = cluster.engine(KVC_NAMESPACE="other").connect()
    assert writer.save(40, 1) == (40, None)
    assert writer.ask("connector.clear()")  # at once, while files are still being written
    assert reader.ask("any(connector.stored(chain(40, 1)))") is False
    assert not block_files(kept)
    assert (writer.save(40), other.save(3)) == ((40, None), (3, None))
    for holder in cluster.holders:
        kill(holder)
    eventually(lambda: reader.load(40) == (40, None))  # 40 MiB, through a local buffer of 16
    assert reader.metric("backend_faults_total", kind="buffer") == 0
    assert len(block_files(kept)) == 40
    cluster.await_segments(0)
    assert reader.ask("connector.clear()") is False  # without room for its marker, it cannot find the files
    cluster.start_holder(network.add_host())
    cluster.await_segments(1)
    assert reader.ask("connector.clear()")
    assert not block_files(kept)
    assert eventually(lambda: other.load(3) == (3, None))


def block_files(folder):
    """Those of the default namespace. The core may write its catalog again at any time."""
    return [file for file in folder.rglob(name_prefix("default") + "*") if file.stat().st_size > 1 << 16]
