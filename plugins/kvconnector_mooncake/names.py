"""Lists the keys and variables of each Mooncake setting, and which of them each engine's own connector reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvconnector.settings import parse_size
from kvconnector_mooncake import values

FILE_VARIABLE, SGLANG_FILE_VARIABLE = "MOONCAKE_CONFIG_PATH", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"


class Setting(NamedTuple):
    """`keys` are for a file or an extra config. Of several names in one source, the first wins."""

    parse: Callable[[object], Any]
    keys: tuple[str, ...]
    variables: tuple[str, ...]
    only_in: str | None = None


def _plain(parse: Callable[[object], Any], key: str, only_in: str | None = None) -> Setting:
    return Setting(parse, (key,), (f"MOONCAKE_{key.upper()}",), only_in)


SETTINGS = {
    "master": Setting(
        values.parse_master,
        ("master_server_address", "master_server_addr"),
        ("MOONCAKE_MASTER", "MOONCAKE_MASTER_SERVER_ADDR"),
    ),
    "master_metrics_host": Setting(values.parse_bare_host, (), ("MOONCAKE_MASTER_METRICS_HOST",)),
    "master_metrics_port": _plain(values.parse_port, "master_metrics_port"),
    "metadata_server": Setting(
        values.parse_metadata, ("metadata_server",), ("MOONCAKE_METADATA_SERVER", "MOONCAKE_TE_META_DATA_SERVER")
    ),
    "devices": Setting(
        values.parse_nics, ("device_name", "rdma_devices"), ("MOONCAKE_DEVICE", "MOONCAKE_RDMA_DEVICES")
    ),
    "local_hostname": Setting(
        values.parse_host, ("local_hostname",), ("MOONCAKE_LOCAL_HOSTNAME", "MOONCAKE_REQUESTER_LOCAL_HOSTNAME")
    ),
    "protocol": _plain(values.parse_protocol, "protocol"),
    "global_segment_size": _plain(parse_size, "global_segment_size"),
    "local_buffer_size": _plain(parse_size, "local_buffer_size"),
    "standalone": Setting(values.parse_standalone, ("mode", "standalone_storage"), ("MOONCAKE_STANDALONE_STORAGE",)),
    "tenant_id": _plain(values.parse_text, "tenant_id"),
    "replica_num": _plain(values.parse_replicas, "replica_num"),
    "preferred_segment": _plain(values.parse_text, "preferred_segment"),
    "with_soft_pin": _plain(values.parse_switch, "with_soft_pin"),
    "with_hard_pin": _plain(values.parse_switch, "with_hard_pin"),
    "check_server": _plain(values.parse_switch, "check_server", "sglang"),
    "enable_ssd_offload": _plain(values.parse_switch, "enable_ssd_offload", "sglang"),
    "ssd_offload_path": Setting(
        values.parse_folder, ("ssd_offload_path",), ("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",), "sglang"
    ),
    "max_mr_size": Setting(values.parse_registration, (), ("MC_MAX_MR_SIZE",)),
    "rank": Setting(values.parse_rank, (), ("LOCAL_RANK",)),
}

# Variables that mean `local_hostname` to one engine, and may mean something else to any other program.
HOST_VARIABLES = ("LOCAL_HOSTNAME", "VLLM_HOST_IP")

# vLLM's `enable_offload` only keeps each read within the buffer of a holder's SSD, which our batches always are.
SATISFIED_KEYS = ("enable_offload",)


class Engine(NamedTuple):
    """The names that an engine's own connector reads. `unused` are those of its variables that mean nothing here."""

    title: str
    file_variable: str
    master_key: str
    keys: tuple[str, ...]
    variables: tuple[str, ...]
    unused: tuple[str, ...]
    segment_size: int


_COMMON_KEYS = ("metadata_server", "protocol", "global_segment_size", "local_buffer_size")
ENGINES = {
    "vllm": Engine(
        "vLLM",
        FILE_VARIABLE,
        "master_server_address",
        (*_COMMON_KEYS, "master_server_address", "device_name", "mode", "tenant_id"),
        ("MOONCAKE_REQUESTER_LOCAL_HOSTNAME", "VLLM_HOST_IP", "MOONCAKE_PREFERRED_SEGMENT"),
        ("VLLM_MOONCAKE_STORE_TIER_LOG", "VLLM_MOONCAKE_LOAD_RECV_THREADS", "VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO"),
        4 << 30,
    ),
    "sglang": Engine(
        "SGLang",
        SGLANG_FILE_VARIABLE,
        "master_server_address",
        (
            *_COMMON_KEYS,
            "master_server_address",
            "master_metrics_port",
            "device_name",
            "local_hostname",
            "standalone_storage",
            "tenant_id",
            "check_server",
            "enable_ssd_offload",
            "ssd_offload_path",
        ),
        (
            "MOONCAKE_MASTER",
            "MOONCAKE_MASTER_METRICS_PORT",
            "MOONCAKE_TE_META_DATA_SERVER",
            "MOONCAKE_DEVICE",
            "MOONCAKE_LOCAL_HOSTNAME",
            "LOCAL_HOSTNAME",
            "MOONCAKE_PROTOCOL",
            "MOONCAKE_GLOBAL_SEGMENT_SIZE",
            "MOONCAKE_STANDALONE_STORAGE",
            "MOONCAKE_TENANT_ID",
            "MOONCAKE_CHECK_SERVER",
            "MOONCAKE_ENABLE_SSD_OFFLOAD",
            "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
        ),
        (
            "MOONCAKE_CLIENT",
            "MOONCAKE_ENABLE_EGM_STORE_POOL",
            "MOONCAKE_EGM_NUMA_NODES",
            "SGLANG_HICACHE_MOONCAKE_REUSE_TE",
        ),
        4 << 30,
    ),
    "fastdeploy": Engine(
        "FastDeploy",
        FILE_VARIABLE,
        "master_server_addr",
        (*_COMMON_KEYS, "master_server_addr", "rdma_devices", "local_hostname"),
        (
            "MOONCAKE_MASTER_SERVER_ADDR",
            "MOONCAKE_METADATA_SERVER",
            "MOONCAKE_RDMA_DEVICES",
            "MOONCAKE_LOCAL_HOSTNAME",
            "MOONCAKE_PROTOCOL",
            "MOONCAKE_GLOBAL_SEGMENT_SIZE",
            "MOONCAKE_LOCAL_BUFFER_SIZE",
        ),
        (),
        1 << 30,
    ),
}

# Keys of the engines that ask for nothing while they are off, and so are named as unused only when on.
SWITCH_KEYS = (
    "check_server",
    "enable_ssd_offload",
    "enable_egm_store_pool",
    "enable_group_semantics",
    "hbm_segment_size",
)
