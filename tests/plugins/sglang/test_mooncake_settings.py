"""Mooncake's settings mean to kvconnector what they mean to the installed SGLang's own backend."""

import tests.plugins.sglang.bootstrap  # noqa: F401

# isort: split
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from sglang.srt.mem_cache.storage.mooncake_store import mooncake_store

from kvconnector_mooncake import names
from kvconnector_sglang.extra_config import settings_of
from tests.plugins.mooncake.engine_settings import documented, give, names_read_by, ours, recorded, some  # noqa: F401
from tests.plugins.sglang.harness import OURS, serving, tokens

FILE = "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"
VARIABLES = {
    "master_server_address": "MOONCAKE_MASTER",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "device_name": "MOONCAKE_DEVICE",
    "ssd_offload_path": "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
}


def source(chooser, number, folder):
    """Some of the keys, with values that tell which source they came from."""
    keys = {
        "local_hostname": f"192.0.2.{number}",
        "metadata_server": chooser.choice(["P2PHANDSHAKE", f"http://192.0.2.{number}:8080/metadata"]),
        "protocol": ["tcp", "efa", "ascend"][number - 1],
        "device_name": chooser.choice(["", f"a{number},b{number}", f'{{"0": "c{number},d", "1": "e"}}', '{0: "f"}']),
        "global_segment_size": chooser.choice([f"{number}gb", (number << 28) + 1]),
        "local_buffer_size": number << 20,
        "tenant_id": chooser.choice([f" tenant{number} ", ""]),
        "master_metrics_port": 9100 + number,
        "check_server": chooser.random() < 0.5,
        "enable_ssd_offload": chooser.random() < 0.7,
        "ssd_offload_path": str(folder / f"ssd{number}"),
    }
    return some(chooser, keys) | some(chooser, {"master_server_address": f"192.0.2.{number}:50051"})


class Stop(Exception):
    pass


def test_a_rank_joins_with_what_sglangs_own_backend_would(recorded, monkeypatch, tmp_path):  # noqa: F811
    def stop(store):  # the first thing after `setup`
        raise Stop(store.config)

    monkeypatch.setattr(mooncake_store.MooncakeStore, "_mount_hbm_segment", stop)
    monkeypatch.setattr(mooncake_store.MooncakeStore, "check_server", lambda _: None)
    masters = set()
    for seed in range(300):
        chooser = random.Random(seed)
        extra, file, keys = (source(chooser, number, tmp_path) for number in (1, 2, 3))
        keys.pop("local_buffer_size", None)  # SGLang has no such variable
        variables = {VARIABLES.get(key, f"MOONCAKE_{key.upper()}"): value for key, value in keys.items()}
        variables |= some(chooser, {"LOCAL_HOSTNAME": "192.0.2.4"}, 0.3)
        place = {"tp_size": 4, "tp_rank": chooser.randrange(4), "pp_size": chooser.choice([1, 3]), "pp_rank": 0}
        config = SimpleNamespace(extra_config=extra, dp_rank=1, attn_cp_rank=0, dcp_size=1, model_name=None, **place)
        with monkeypatch.context() as patch:
            give(patch, variables, file if chooser.random() < 0.5 else None, tmp_path / "mooncake.json", FILE)
            with pytest.raises((Stop, ValueError)) as stopped:
                mooncake_store.MooncakeStore(config)
            if stopped.type is ValueError:
                assert "master" in str(stopped.value).lower()
                continue
            settings, arguments = ours(rank=7, **settings_of(config))
        (parsed,), theirs = stopped.value.args, recorded.pop()
        theirs["local_hostname"] = theirs["local_hostname"].replace("localhost", "127.0.0.1")
        if "enable_ssd_offload" not in theirs:
            theirs.pop("ssd_offload_path", None)
        assert arguments == theirs, seed
        assert (settings.awaits_pool, settings.metrics_address()[1]) == (
            parsed.check_server,
            parsed.master_metrics_port,
        )
        masters.add(theirs["master_server_addr"])
    assert len(masters) == 3


def test_the_table_has_every_key_and_variable_that_sglang_reads_and_each_is_provided_for():
    assert names_read_by([Path(mooncake_store.__file__)]) == documented("SGLang")
    rules = names.ENGINES["sglang"]
    unused_keys = {"client_server_address", "egm_numa_nodes", *names.SWITCH_KEYS}
    elsewhere = {FILE, "extra_backend_tag", "MOONCAKE_HBM_SEGMENT_SIZE"}
    assert {*rules.keys, *rules.variables, *rules.unused, *unused_keys, *elsewhere} == documented("SGLang")


def test_a_server_with_mooncake_in_its_extra_config_needs_no_other_setting(model, cluster, monkeypatch, tmp_path):
    for name in (*cluster.environment, "KVC_BACKEND"):
        monkeypatch.delenv(name)
    extra = OURS | {
        "master_server_address": cluster.environment["MOONCAKE_MASTER"],
        "master_metrics_port": cluster.environment["MOONCAKE_MASTER_METRICS_PORT"],
        "check_server": True,
        "protocol": "tcp",
        "global_segment_size": 100_000_000,
        "extra_backend_tag": "blue",
    }
    with serving(model, rank=2, ranks=3, extra=extra) as rank:
        assert rank.backup(tokens(3)) == 3
        settings = rank.storage._store.settings
        assert (settings.backend, settings.namespace) == ("local,mooncake", "default/blue")
        assert ours(engine=settings.engine)[0].global_segment_size == 33_333_333
        monkeypatch.setenv("KVC_BACKEND", "mooncake")
        with serving(model, rank=2, ranks=3, extra=extra | {"global_segment_size": 0}) as other:
            assert other.prefetch(tokens(3)) == 3
