"""Settings under an engine's rules. The suites of vLLM and SGLang compare those rules with the engines' own."""

import pytest

import kvconnector as kvc
from kvconnector.settings import Settings
from kvconnector_mooncake import names, readiness
from kvconnector_mooncake.settings import _warn_unused
from tests.cli.conftest import cli  # noqa: F401
from tests.plugins.mooncake.engine_settings import documented, give, ours, recorded  # noqa: F401
from tests.support import Engine, chain, eventually

pytestmark = pytest.mark.usefixtures("first_warning")
SGLANG_FILE = "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"


@pytest.fixture
def first_warning():
    _warn_unused.cache_clear()


@pytest.fixture
def read(recorded, monkeypatch, tmp_path):  # noqa: F811
    def read(engine, file=None, variable="MOONCAKE_CONFIG_PATH", **variables):
        give(monkeypatch, variables, file, tmp_path / "mooncake.json", variable)
        return ours(engine=engine, rank=4)[0]

    return read


def test_fastdeploy_reads_its_file_alone_and_deals_out_the_nics(read, caplog):
    variables = {"MOONCAKE_MASTER_SERVER_ADDR": "b:1", "MOONCAKE_GLOBAL_SEGMENT_SIZE": 0, "MOONCAKE_PROTOCOL": "tcp"}
    settings = read({"name": "fastdeploy", "rank": 1}, MOONCAKE_RDMA_DEVICES="x,y,z", **variables)
    assert (settings.master, settings.global_segment_size, settings.devices) == ("b:1", 0, ("y",))
    file = {"master_server_addr": "a:1", "rdma_devices": "p,p,q,q", "protocol": "tcp"}
    settings = read({"name": "fastdeploy", "rank": 6}, file)
    assert (settings.master, settings.global_segment_size, settings.devices) == ("a:1", 1 << 30, ("q",))
    assert not caplog.records
    read("fastdeploy", file)
    (record,) = caplog.records
    named = [name for name in (*variables, "MOONCAKE_RDMA_DEVICES") if f"{name} (FastDeploy's" in record.message]
    assert named == ["MOONCAKE_MASTER_SERVER_ADDR", "MOONCAKE_GLOBAL_SEGMENT_SIZE", "MOONCAKE_RDMA_DEVICES"]


def test_fastdeploys_column_of_the_table_is_provided_for():
    rules = names.ENGINES["fastdeploy"]
    provided = {rules.file_variable, *rules.keys, *rules.variables, "MC_MAX_MR_SIZE", "MC_TCP_BIND_ADDRESS"}
    assert provided == documented("FastDeploy")


@pytest.mark.parametrize(
    ("engine", "master"),
    [("vllm", "MOONCAKE_MASTER"), ("sglang", "MOONCAKE_MASTER_SERVER_ADDR"), ("fastdeploy", "MOONCAKE_MASTER")],
)
def test_settings_that_the_engines_own_connector_would_not_start_with_mean_the_same_as_without_it(read, engine, master):
    info = {"name": engine, "rank": 0, "ranks": 8}
    assert read(info, **{master: "a:1"}).global_segment_size is None
    file = {"protocol": "rdma", "global_segment_size": "1gb"}
    settings = read(info, file, MOONCAKE_DEVICE="x,y,z", MOONCAKE_PROTOCOL="tcp")
    assert settings.model_dump() == read(None).model_dump()
    assert (settings.devices, settings.protocol, settings.global_segment_size) == (("y",), "tcp", 1 << 30)


def test_a_name_that_the_engine_does_not_know_fills_a_gap(read, caplog):
    settings = read("vllm", {"master_server_address": "a:1"}, MOONCAKE_TENANT_ID="blue", MOONCAKE_DEVICE="x,y,z")
    assert (settings.tenant_id, settings.devices, caplog.records) == ("blue", ("y",), [])


def test_sglang_in_standalone_mode_gives_no_memory_and_needs_a_master(read, caplog):
    file = {"standalone_storage": True, "client_server_address": "127.0.0.1:50052", "global_segment_size": "8gb"}
    with pytest.raises(kvc.ConfigError, match="client_server_address leads only to a mooncake_client"):
        read("sglang", file, SGLANG_FILE)
    assert read("sglang", file | {"master_server_address": "a:1"}, SGLANG_FILE).global_segment_size == 0
    assert "no effect: client_server_address in the file;" in caplog.text
    assert read("sglang", file, SGLANG_FILE, MOONCAKE_MASTER="a:1").global_segment_size == 0


def test_the_backend_follows_the_engine_to_mooncake_unless_it_is_chosen(monkeypatch):
    monkeypatch.setenv("MOONCAKE_MASTER", "a:1")
    backends = [Settings.load(engine=engine).backend for engine in (None, "vllm", "sglang")]
    assert backends == ["local", "local", "local,mooncake"]
    monkeypatch.setenv("KVC_BACKEND", "local")
    assert Settings.load(engine="sglang").backend == "local"


def test_the_engines_file_may_be_named_in_the_env_file(tmp_path):
    (tmp_path / "env").write_text("MOONCAKE_CONFIG_PATH=/etc/mooncake.json")
    assert Settings.load(tmp_path / "env", engine="vllm").backend == "local,mooncake"


def test_mooncake_settings_that_are_not_valid_stop_only_an_engine_that_asked_for_mooncake(monkeypatch, caplog):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", "/nowhere/mooncake.json")
    with (engine := Engine()).connect(engine="vllm") as connector:
        assert engine.save(connector, chain(2)).by_tier == {"dram": 2}
    (warning,) = caplog.messages
    assert "/nowhere/mooncake.json" in warning and "KVC_BACKEND=local" in warning
    with pytest.raises(kvc.ConfigError, match="MOONCAKE_CONFIG_PATH"):
        engine.connect(engine="vllm", backend="local,mooncake")


def test_a_port_variable_that_kubernetes_made_from_a_service_is_read(read):
    assert read(None, MOONCAKE_MASTER_METRICS_PORT="tcp://127.0.0.1:9004").master_metrics_port == 9004


@pytest.mark.parametrize("value", ["vlm", "{sglang}", '{"name": "sglang", "ranks": 0}', '{"name": "vllm", "tp": 2}'])
def test_a_bad_engine_is_refused(monkeypatch, value):
    monkeypatch.setenv("KVC_ENGINE", value)
    with pytest.raises(kvc.ConfigError, match=r"^KVC_ENGINE=.* is not valid"):
        Settings.load()


def test_doctor_shows_the_values_in_force_under_the_engines_rules(cli, cluster, monkeypatch, tmp_path):  # noqa: F811
    file = {"master_server_address": cluster.environment["MOONCAKE_MASTER"], "global_segment_size": "128mb"}
    engine = '{"name": "sglang", "ranks": 4, "extra_config": {"replica_num": 2}}'
    variables = {"KVC_ENGINE": engine, "MOONCAKE_TENANT_ID": "blue", "LOCAL_HOSTNAME": "127.0.0.1"}
    give(monkeypatch, variables, file, tmp_path / "mooncake.json", SGLANG_FILE)
    monkeypatch.delenv("MOONCAKE_LOCAL_HOSTNAME")
    report = cli("doctor", "--json").json
    shown = {row["name"]: (row["value"], row["source"]) for row in report["settings"]}
    expected = {
        "KVC_ENGINE": ("sglang", "environment"),
        "MOONCAKE_GLOBAL_SEGMENT_SIZE": (32 << 20, "config_file"),
        "MOONCAKE_TENANT_ID": (None, "default"),
        "MOONCAKE_PROTOCOL": ("tcp", "environment"),
        "MOONCAKE_REPLICA_NUM": (2, "extra_config"),
        "LOCAL_HOSTNAME": ("127.0.0.1", "environment"),
    }
    assert {name: shown[name] for name in expected} == expected
    assert [trip["tier"] for trip in report["round_trips"]] == ["mooncake"]


def test_check_server_waits_until_the_pool_has_memory(cluster, monkeypatch):
    monkeypatch.setenv("MOONCAKE_CHECK_SERVER", "1")
    cluster.holder.kill()
    cluster.restart_master()
    engine = {"name": "sglang", "worker": "rank_0"}
    with monkeypatch.context() as patch, pytest.raises(kvc.BackendUnavailable, match="listed no segment"):
        patch.setattr(readiness, "_PATIENCE", 0)
        Engine().connect(engine=engine)
    pauses = []
    pause = {"sleep": lambda _: pauses.append(cluster.restart_holder()), "monotonic": lambda: 0}
    monkeypatch.setattr(readiness, "time", type("Clock", (), pause))
    Engine().connect(engine=engine).close()
    assert len(pauses) == 1


def test_a_rank_offloads_to_a_folder_of_its_own(start_cluster, monkeypatch, tmp_path):
    cluster = start_cluster("16MB", "--enable_offload=true")
    cluster.holder.kill()
    cluster.restart_master()
    tuning = {"HEARTBEAT_INTERVAL_SECONDS": 1, "BUCKET_KEYS_LIMIT": 2, "LOCAL_BUFFER_SIZE_BYTES": 16 << 20}
    give(monkeypatch, {f"MOONCAKE_OFFLOAD_{name}": value for name, value in tuning.items()})
    extra = {
        "master_server_address": cluster.environment["MOONCAKE_MASTER"],
        "global_segment_size": "32mb",
        "enable_ssd_offload": True,
        "ssd_offload_path": str(tmp_path / "ssd"),
    }
    engine = Engine()
    with engine.connect(engine={"name": "sglang", "worker": "rank_1", "extra_config": extra}) as connector:
        assert engine.save(connector, chain(8)).blocks == 8
        eventually(lambda: any(path.is_file() and path.stat().st_size for path in tmp_path.glob("ssd/rank_1/**/*")))
        assert engine.load(connector, chain(8)).blocks == 8


def test_the_start_up_line_names_the_master_and_the_memory_given(cluster, monkeypatch, caplog):
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "32m")
    caplog.set_level("INFO")
    Engine().connect(backend="mooncake").close()
    (line,) = caplog.messages
    assert f"mooncake (master {cluster.environment['MOONCAKE_MASTER']}, 32 MiB given to the pool)" in line
