"""Mooncake's settings mean to kvconnector what they mean to the installed vLLM's own MooncakeStoreConnector."""

import logging
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.distributed import mooncake_store
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import rdma_utils
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store import worker

from kvconnector.settings import Settings
from kvconnector_mooncake import names
from kvconnector_vllm.common import extra_config
from tests.plugins.mooncake.engine_settings import documented, give, names_read_by, ours, recorded, some  # noqa: F401
from tests.plugins.vllm.interface.rig import OURS, configure

TEXT = list(range(200))
FILE = {
    "metadata_server": "http://192.0.2.1:8080/metadata",
    "protocol": "tcp",
    "device_name": "mlx5_0,mlx5_1",
    "global_segment_size": "1.5 GB",
    "local_buffer_size": "64mb",
    "tenant_id": " blue ",
}
# vLLM reads none of these, and so they must not beat the file.
OTHERS = {
    "MOONCAKE_MASTER": "192.0.2.2:1",
    "MOONCAKE_TE_META_DATA_SERVER": "P2PHANDSHAKE",
    "MOONCAKE_PROTOCOL": "efa",
    "MOONCAKE_DEVICE": "mlx5_9",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "1gb",
    "MOONCAKE_LOCAL_BUFFER_SIZE": "1mb",
    "MOONCAKE_TENANT_ID": "red",
    "MOONCAKE_LOCAL_HOSTNAME": "192.0.2.2",
}


def transfer(role="kv_both", **extra):
    return OURS | {"kv_role": role, "kv_connector_extra_config": extra}


def settings_of(config, is_worker=True, is_nested=False):
    return extra_config.settings_of(config, is_worker=is_worker, is_nested=is_nested)


def test_a_worker_joins_with_what_vllms_own_connector_would(recorded, llama_config, monkeypatch, tmp_path):  # noqa: F811
    alone = SimpleNamespace(world_size=1)
    results = {"get_tensor_model_parallel_rank": 1, "get_tensor_model_parallel_world_size": 2}
    results |= {"get_pcp_group": alone, "get_dcp_group": alone, "resolve_kv_cache_block_sizes": (16, 16)}
    for name, result in results.items():
        monkeypatch.setattr(worker, name, lambda *_, result=result: result)
    # A consumer that looks nothing up stops once it has joined.
    config = configure(llama_config, transfer=transfer("kv_consumer"))
    config.parallel_config.rank, config.parallel_config.tensor_parallel_size = 1, 2
    for seed in range(100):
        chooser = random.Random(seed)
        file = some(chooser, FILE, 1 if seed % 2 else 0.5) | {"master_server_address": "192.0.2.1:50051"}
        file |= some(chooser, {"local_hostname": "localhost", "enable_offload": True})
        file |= chooser.choice([{}, {"device_name": ""}, {"mode": "standalone-store", "global_segment_size": 0}])
        variables = {"MOONCAKE_REQUESTER_LOCAL_HOSTNAME": "192.0.2.3", "MOONCAKE_PREFERRED_SEGMENT": "192.0.2.3:1"}
        variables = some(chooser, variables) | {"VLLM_HOST_IP": "192.0.2.4"} | (OTHERS if seed % 2 else {})
        extra = {"enable_lookup": False} | some(chooser, {"preferred_segment": "192.0.2.5:1"})
        config.kv_transfer_config.kv_connector_extra_config = extra
        with monkeypatch.context() as patch:
            give(patch, variables, file, tmp_path / "mooncake.json")
            own = worker.MooncakeStoreWorker(config, SimpleNamespace(kv_cache_groups=[]))
            settings, arguments = ours(rank=1, **settings_of(config))
        theirs = recorded.pop()
        for key, their_default, our_default in (
            ("metadata_server", "", "P2PHANDSHAKE"),
            ("local_buffer_size", 4 << 30, 16 << 20),
        ):
            if key not in file:
                assert (theirs.pop(key), arguments.pop(key)) == (their_default, our_default)
        assert arguments == theirs, seed
        assert settings.replicate_config() == {"replica_num": 1} | vars(own.store_replicate_config), seed


def test_the_table_has_every_key_and_variable_that_vllm_reads_and_each_is_provided_for():
    files = [Path(mooncake_store.__file__), Path(rdma_utils.__file__), *Path(worker.__file__).parent.glob("*.py")]
    # `get_ip` reads the one, and the other is where vLLM keeps all of its sockets.
    assert names_read_by(files) ^ {"VLLM_HOST_IP", "VLLM_RPC_BASE_PATH"} == documented("vLLM")
    rules = names.ENGINES["vllm"]
    in_backend = {rules.file_variable, *rules.keys, *rules.variables, *rules.unused, *names.SATISFIED_KEYS}
    assert {*in_backend, *extra_config.TRANSLATED, *extra_config.UNUSED, "preferred_segment"} == documented("vLLM")


@pytest.mark.parametrize(
    "extra",
    [
        {"store_tp_size": 8},
        {"store_tp_size": "8"},
        {"store_tp_size": 8, "enable_store_tp_lcm": True, "prefill_tp_sizes": [4, 6]},
        {"store_tp_size": 8, "enable_store_tp_lcm": True, "prefill_tp_sizes": []},
        {"prefill_tp_sizes": [4, 6]},
    ],
)
def test_the_stores_tp_size_is_vllms(llama_config, extra):
    settings = settings_of(configure(llama_config, transfer=transfer(**extra)))
    assert settings.get("shared_tp_size") == worker.resolve_store_tp_size(extra)


def test_vllms_file_turns_mooncake_on_unless_it_may_be_for_another_connector(llama_config, monkeypatch):
    def backend(**options):
        return Settings.load(**settings_of(configure(llama_config), **options)).backend

    assert backend() == "local"
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", "mooncake.json")
    assert (backend(), backend(is_nested=True)) == ("local,mooncake", "local")


def test_keys_without_effect_are_named_once(start, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    for _ in range(2):
        start(transfer=transfer(load_async=True, lookup_rpc_port=7, num_workers=4, replica_num=2, store_tp_size=-1))
    (message,) = [message for message in caplog.messages if "no effect" in message]
    assert message.endswith(
        "remove them: lookup_rpc_port, num_workers, store_tp_size (this engine's KV cannot be cut to that size)"
    )


def test_cache_prefix_keeps_engines_apart(start):
    assert [start(transfer=transfer(cache_prefix=prefix)).run(TEXT) for prefix in ("a", "", "a")] == [0, 0, 192]


def test_an_engine_without_lookups_saves_and_never_loads(start):
    assert [start(transfer=transfer(enable_lookup=looks)).run(TEXT) for looks in (False, False, True)] == [0, 0, 192]


def test_a_consumer_saves_only_with_save_decode_cache(start):
    hits = [
        start(transfer=transfer("kv_consumer", save_decode_cache=saves)).run(TEXT) for saves in (False, True, False)
    ]
    assert hits == [0, 0, 192]
