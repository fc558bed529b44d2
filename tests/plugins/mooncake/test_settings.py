"""The files and variables that users of vLLM, SGLang and FastDeploy already have."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_mooncake import addresses
from kvconnector_mooncake.process import import_failure
from kvconnector_mooncake.settings import MooncakeSettings, _warn_unused
from tests.support import Engine, chain

VLLM = {
    "mode": "standalone-store",
    "metadata_server": "P2PHANDSHAKE",
    "master_server_address": "master:50052",
    "global_segment_size": "4gb",
    "local_buffer_size": "16 MB",
    "protocol": "rdma",
    "device_name": "mlx5_0,mlx5_1",
    "enable_offload": "false",
}
SGLANG = VLLM | {"global_segment_size": 4294967296, "standalone_storage": False, "tenant_id": None, "protocol": "RDMA"}
FASTDEPLOY = {
    "local_hostname": "",
    "metadata_server": "p2phandshake",
    "master_server_addr": "master:50052",
    "global_segment_size": "4294967296",
    "local_buffer_size": 16777216.0,
    "protocol": "rdma",
    "rdma_devices": "mlx5_0, mlx5_1",
}
EXPECTED = {
    "master": "master:50052",
    "metadata_server": "P2PHANDSHAKE",
    "devices": ("mlx5_0", "mlx5_1"),
    "protocol": "rdma",
    "global_segment_size": 4 << 30,
    "local_buffer_size": 16 << 20,
}


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("MC_", "SGLANG_HICACHE_", "LOCAL_RANK")):
            monkeypatch.delenv(name)


@pytest.fixture
def read(monkeypatch, tmp_path):
    def read(file=None, variable="MOONCAKE_CONFIG_PATH", **variables):
        if file is not None:
            (tmp_path / "config.json").write_bytes(file if isinstance(file, bytes) else json.dumps(file).encode())
            variables[variable] = str(tmp_path / "config.json")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return MooncakeSettings.read(Settings.load())

    return read


@pytest.fixture
def unprobed(monkeypatch):
    monkeypatch.setattr(addresses, "probe", lambda *_: "192.0.2.7")


def given(settings):
    return settings.model_dump(exclude_defaults=True, exclude={"config_path", "sglang_config_path", "standalone"})


@pytest.mark.parametrize("variable", ["MOONCAKE_CONFIG_PATH", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"])
@pytest.mark.parametrize("file", [VLLM, SGLANG, FASTDEPLOY])
def test_each_engines_file_works_also_with_a_bom_and_crlf(read, file, variable):
    assert given(read(file, variable)) == EXPECTED
    windows = json.dumps(file, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert given(read(windows, variable)) == EXPECTED


@pytest.mark.parametrize(
    "names", [("MASTER", "TE_META_DATA_SERVER", "DEVICE"), ("MASTER_SERVER_ADDR", "METADATA_SERVER", "RDMA_DEVICES")]
)
def test_each_engines_variables_work(read, names):
    values = dict(zip(names, ["master:50052", "P2PHANDSHAKE", "mlx5_0,mlx5_1"], strict=True))
    values |= {"PROTOCOL": " RDMA ", "GLOBAL_SEGMENT_SIZE": "4GB", "LOCAL_BUFFER_SIZE": "16777216", "TENANT_ID": " "}
    assert given(read(**{f"MOONCAKE_{name}": value for name, value in values.items()})) == EXPECTED


def test_the_environment_beats_the_file_key_by_key(read, tmp_path):
    (tmp_path / "env").write_text("MOONCAKE_TENANT_ID=blue\nMOONCAKE_LOCAL_HOSTNAME=unused\n")
    settings = read(
        VLLM | {"local_hostname": "head-node"},
        KVC_ENV_FILE=str(tmp_path / "env"),
        MOONCAKE_LOCAL_HOSTNAME="node7",
        MOONCAKE_GLOBAL_SEGMENT_SIZE="0",
        MOONCAKE_DEVICE="auto-discovery",
        MOONCAKE_PROTOCOL="",
    )
    changed = {"local_hostname": "node7", "global_segment_size": 0, "devices": (), "tenant_id": "blue"}
    assert given(settings) == EXPECTED | changed


@pytest.mark.parametrize(
    ("typed", "master", "servers"),
    [
        ("host", "host:50051", [("host", 50051)]),
        ("[::1]:50052", "[::1]:50052", [("::1", 50052)]),
        ("::1", "[::1]:50051", [("::1", 50051)]),
        ("etcd://a:2379;b:2380", "etcd://a:2379;b:2380", [("a", 2379), ("b", 2380)]),
        ("etcd://a;etcd://b;", "etcd://a;etcd://b;", [("a", 2379), ("b", 2379)]),
        ("redis://:p@ss/@host:6399/0", "redis://:p@ss/@host:6399/0", [("host", 6399)]),
        ("k8s://space/lease", "k8s://space/lease", []),
    ],
)
def test_masters_are_taken_as_written(read, typed, master, servers):
    assert read(MOONCAKE_MASTER=typed).master == master
    assert addresses.endpoints(master) == servers


@pytest.mark.parametrize(
    ("key", "variable", "value"),
    [
        ("global_segment_size", "MOONCAKE_GLOBAL_SEGMENT_SIZE", "-5"),
        ("local_buffer_size", "MOONCAKE_LOCAL_BUFFER_SIZE", "50%"),
        ("master_server_address", "MOONCAKE_MASTER", "host:99999"),
        ("master_server_address", "MOONCAKE_MASTER", "host:port"),
        ("metadata_server", "MOONCAKE_METADATA_SERVER", "P2P"),
        ("protocol", "MOONCAKE_PROTOCOL", "tcp/ip"),
        ("device_name", "MOONCAKE_DEVICE", "mlx5_0 mlx5_1"),
        ("local_hostname", "MOONCAKE_LOCAL_HOSTNAME", "my host"),
        ("replica_num", "MOONCAKE_REPLICA_NUM", "0"),
        ("with_soft_pin", "MOONCAKE_WITH_SOFT_PIN", "always"),
    ],
)
def test_a_bad_value_is_refused_by_name(read, key, variable, value):
    with pytest.raises(kvc.ConfigError, match=f"config.json', whose {key}='{value}' is not valid: use"):
        read(VLLM | {key: value})
    with pytest.raises(kvc.ConfigError, match=f"^{variable}='{value}' is not valid: use"):
        read(**{variable: value})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{"protocol": "tcp",}', "not valid JSON.* line 1"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b" " * (2 << 20), "1 MiB limit"),
        ("{}".encode("utf-16"), "not UTF-8"),
        ({"prefill_url": "a:1", "decode_url": "b:1"}, "point-to-point transfer engine"),
        ({"protocol": "tcp"}, "names no master"),
        ({"standalone_storage": True, "client_server_address": "a:1"}, "only to a mooncake_client.*add master_server"),
        (VLLM | {"global_segment_size": True}, "global_segment_size=True"),
        (VLLM | {"protocol": ["tcp"]}, "one line of text"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(read, content, complaint):
    with pytest.raises(kvc.ConfigError, match=f"MOONCAKE_CONFIG_PATH names .*{complaint}"):
        read(content)


@pytest.mark.parametrize(
    ("ranks", "nics"),
    [
        ({}, "a,b,c"),
        ({"LOCAL_RANK": "-1"}, "a,b,c"),
        ({"LOCAL_RANK": "4"}, "b"),
        ({"LOCAL_RANK": "4", "KVC_RANK": "0"}, "a"),
    ],
)
def test_each_rank_takes_one_nic(read, unprobed, ranks, nics):
    arguments = read(MOONCAKE_DEVICE="a,b,c", **ranks).setup(0).arguments
    assert (arguments["rdma_devices"], arguments["protocol"]) == (nics, "rdma")


@pytest.mark.parametrize(("rank", "nics"), [("0", "a,b"), ("1", "c"), ("2", ""), ("", "a,b,c")])
@pytest.mark.parametrize("write", [json.dumps, dict])
def test_a_map_gives_each_rank_its_nics(read, unprobed, write, rank, nics):
    settings = read(VLLM | {"device_name": write({"0": "a,b", "1": "c"})}, KVC_RANK=rank)
    assert settings.setup(0).arguments["rdma_devices"] == nics


def test_keys_without_effect_are_named_once(read, caplog):
    _warn_unused.cache_clear()
    read(SGLANG | {"check_server": False, "hbm_segment_size": 0})
    assert not caplog.records
    for _ in range(2):
        read(VLLM | {"tenant": "blue", "hbm_segment_size": "auto", "device_name": '{0: "a"}'})
    (record,) = caplog.records
    assert "tenant in the file, hbm_segment_size in the file, device_name in the file (a map" in record.message


def test_replication_settings_are_attributes_of_mooncakes_replicate_config(read):
    assert read().replicate_config() == {"replica_num": 1}
    file = VLLM | {"replica_num": 2, "with_soft_pin": True, "with_hard_pin": "yes"}
    attributes = read(file, MOONCAKE_PREFERRED_SEGMENT="node1:50052").replicate_config()
    code = f"""
from mooncake.store import ReplicateConfig
config = ReplicateConfig()
for name, value in {attributes}.items():
    setattr(config, name, type(getattr(config, name))(value))
print(config.replica_num, config.preferred_segment, config.soft_pin_action.name, config.with_hard_pin)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["2", "node1:50052", "ENABLE", "True"]


def test_this_host_is_by_default_the_address_that_reaches_the_master(read, unprobed):
    assert read().setup(0).arguments["local_hostname"] == "192.0.2.7"
    settings = read(MOONCAKE_LOCAL_HOSTNAME="[2001:db8::7]:12345")
    assert [settings.setup(size).arguments["local_hostname"] for size in (0, 1)] == [
        "2001:db8::7",
        "[2001:db8::7]:12345",
    ]


def test_a_connector_works_from_a_file_alone(cluster, read, monkeypatch):
    for name in cluster.environment:
        monkeypatch.delenv(name)
    read(
        {"master_server_addr": cluster.environment["MOONCAKE_MASTER"], "protocol": "tcp", "local_hostname": "localhost"}
    )
    engine = Engine()
    with engine.connect() as connector:
        engine.save(connector, chain(3))
    with engine.connect() as connector:
        assert engine.load(connector, chain(3)).blocks == 3


@pytest.mark.parametrize("form", ["{}", "redis://user:hunter2@{}", "etcd://{0};{0}"])
def test_an_absent_master_is_named_without_its_password(read, form, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        read(MOONCAKE_MASTER=form.format(address))
        with pytest.raises(kvc.BackendUnavailable, match=f"no Mooncake master answers at .*{address}") as caught:
            Engine().connect(backend="mooncake")
    assert "hunter2" not in str(caught.value) + caplog.text


def test_a_name_that_never_resolves_is_given_up_on_within_five_seconds(read, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: time.sleep(20) or [])
    read(MOONCAKE_MASTER="master.invalid")
    assert addresses._PROBE_SECONDS < 5
    monkeypatch.setattr(addresses, "_PROBE_SECONDS", 0.1)
    with pytest.raises(kvc.BackendUnavailable, match=r"master.invalid:50051 \(timed out\)"):
        Engine().connect(backend="mooncake")


def test_an_absent_metadata_server_is_named(cluster, read):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        read(MOONCAKE_METADATA_SERVER=f"http://127.0.0.1:{deaf.getsockname()[1]}/metadata")
        with pytest.raises(kvc.BackendUnavailable, match="no Mooncake metadata server answers at http://127"):
            Engine().connect()


def test_a_missing_wheel_gives_the_line_that_installs_it(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake", None)
    with pytest.raises(kvc.ConfigError, match="pip install 'mooncake-transfer-engine-non-cuda"):
        Engine().connect()


def test_a_broken_system_library_gives_the_line_that_installs_it(cluster, monkeypatch, tmp_path):
    (tmp_path / "libibverbs.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}")
    with pytest.raises(kvc.ConfigError, match=r"libibverbs.so.1.*apt-get install -y libibverbs1 libnuma1 libcurl4"):
        Engine().connect()


def test_the_cuda_wheel_without_cuda_points_to_the_other_wheel():
    error = import_failure("libcuda.so.1: cannot open shared object file: No such file or directory")
    assert "pip install 'mooncake-transfer-engine-non-cuda" in str(error)
