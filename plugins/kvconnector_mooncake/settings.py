"""Reads Mooncake's settings as vLLM, SGLang and FastDeploy name them: a variable, else the file, else the default."""

import json
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_settings import SettingsConfigDict

from kvconnector import ConfigError
from kvconnector.backend import printable
from kvconnector.settings import EnvSettings, Settings, Size, parse_size, read_config_file
from kvconnector_mooncake import addresses

_FILE_VARIABLES = ("MOONCAKE_CONFIG_PATH", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH")
_LOCAL_BUFFER = 16 << 20
_LARGEST_REGISTRATION = 4 << 30
_PAGE = 4096


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip().isprintable():
        raise ValueError("use one line of text")
    return str(value).strip()


def _master(value: object) -> str:
    if "://" in (text := _text(value)):
        addresses.endpoints(text)
        return text
    host, port = addresses.split(text)
    return addresses.join(host, port or addresses.MASTER_PORT)


def _metadata(value: object) -> str:
    if (text := _text(value)).upper() == addresses.PEER_TO_PEER:
        return addresses.PEER_TO_PEER
    if ":" not in text:
        raise ValueError("use P2PHANDSHAKE, or an address such as http://host:8080/metadata or etcd://host:2379")
    addresses.endpoints(text)
    return text


def _host(value: object) -> str:
    addresses.split(text := _text(value))
    return text


def _bare_host(value: object) -> str:
    host, port = addresses.split(_text(value))
    if port:
        raise ValueError("use a host alone, and put the port in MOONCAKE_MASTER_METRICS_PORT")
    return host


def _port(value: object) -> int:
    if not re.fullmatch("[0-9]{1,5}", text := _text(value)) or not 0 < int(text) < 1 << 16:
        raise ValueError("use a port from 1 to 65535")
    return int(text)


def _protocol(value: object) -> str:
    if not re.fullmatch("[a-z_]+", name := _text(value).lower()):
        raise ValueError("use the name of one of Mooncake's transports, such as tcp, rdma, efa or ascend")
    return name


def _devices(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else _text(value).split(",")
    names = tuple(name for name in map(_text, listed) if name and name.lower() != "auto-discovery")
    if not all(re.fullmatch(r"[\w.:-]+", name) for name in names):
        raise ValueError("use auto-discovery, or NICs with commas between them, such as mlx5_0,mlx5_1")
    return names


def _registration(value: object) -> int:
    if 0 < (size := parse_size(value)) < 1 << 20:
        raise ValueError("use 0 for the default, or a size of at least 1 MiB")
    return size


# Each field's keys in the file, and its parser.
_IN_FILE: dict[str, tuple[tuple[str, ...], Callable[[object], object]]] = {
    "master": (("master_server_address", "master_server_addr"), _master),
    "master_metrics_port": (("master_metrics_port",), _port),
    "metadata_server": (("metadata_server",), _metadata),
    "devices": (("device_name", "rdma_devices"), _devices),
    "local_hostname": (("local_hostname",), _host),
    "protocol": (("protocol",), _protocol),
    "global_segment_size": (("global_segment_size",), parse_size),
    "local_buffer_size": (("local_buffer_size",), parse_size),
    "tenant_id": (("tenant_id",), _text),
}


def _variables(*names: str) -> Any:
    return Field(default=None, validation_alias=AliasChoices(*names))


@dataclass(frozen=True)
class Setup:
    """What one Mooncake client is started with."""

    arguments: dict[str, Any]
    variables: dict[str, str]
    piece_bytes: int

    @property
    def master(self) -> str:
        return printable(self.arguments["master_server_addr"])

    def __repr__(self) -> str:
        return printable(", ".join(f"{name}={value}" for name, value in self.arguments.items() if value != ""))


class MooncakeSettings(EnvSettings):
    """The MOONCAKE_* variables. None means that a setting is neither in the environment nor in the file."""

    model_config = SettingsConfigDict(env_prefix="MOONCAKE_", validate_default=False)

    config_path: str | None = None
    sglang_config_path: str | None = _variables(_FILE_VARIABLES[1])
    master: Annotated[str, BeforeValidator(_master)] | None = _variables(
        "MOONCAKE_MASTER", "MOONCAKE_MASTER_SERVER_ADDR"
    )
    master_metrics_host: Annotated[str, BeforeValidator(_bare_host)] | None = None
    master_metrics_port: Annotated[int, BeforeValidator(_port)] | None = None
    metadata_server: Annotated[str, BeforeValidator(_metadata)] | None = _variables(
        "MOONCAKE_METADATA_SERVER", "MOONCAKE_TE_META_DATA_SERVER"
    )
    devices: Annotated[tuple[str, ...], BeforeValidator(_devices)] | None = _variables(
        "MOONCAKE_DEVICE", "MOONCAKE_RDMA_DEVICES"
    )
    local_hostname: Annotated[str, BeforeValidator(_host)] | None = None
    protocol: Annotated[str, BeforeValidator(_protocol)] | None = None
    global_segment_size: Size | None = None
    local_buffer_size: Size | None = None
    tenant_id: Annotated[str, BeforeValidator(_text)] | None = None
    replica_num: Annotated[int, Field(ge=1, le=64)] = 1
    max_mr_size: Annotated[int, BeforeValidator(_registration)] | None = _variables("MC_MAX_MR_SIZE")
    rank: Annotated[int, Field(ge=-1)] | None = _variables("LOCAL_RANK")  # launchers write -1 for none

    @classmethod
    def read(cls, core: Settings) -> "MooncakeSettings":
        """Read the variables, and fill in from the JSON file what they leave unset."""
        settings = cls.load(core.env_file, rank=core.rank)
        for variable, name in zip(_FILE_VARIABLES, (settings.config_path, settings.sglang_config_path), strict=True):
            if name:
                return settings.model_copy(update=settings._from_file(Path(os.path.expanduser(name)), variable))
        return settings

    def replicate_config(self) -> dict[str, Any]:
        """Return the attributes to set on Mooncake's `ReplicateConfig` for every put."""
        return {"replica_num": self.replica_num}

    def metrics_address(self) -> tuple[str, int] | None:
        """Return the host and port of the master's HTTP server, or None if no setting says which host that is."""
        master, port = self.master or "127.0.0.1", self.master_metrics_port or addresses.METRICS_PORT
        if self.master_metrics_host:
            return self.master_metrics_host, port
        return None if "://" in master else (addresses.split(master)[0], port)

    def setup(self, segment_bytes: int) -> Setup:
        """Return the arguments and variables for a client that gives `segment_bytes` to the pool.

        Raises `BackendUnavailable` if the master or the metadata server does not answer.
        """
        master = self.master or addresses.join("127.0.0.1", addresses.MASTER_PORT)
        metadata = self.metadata_server or addresses.PEER_TO_PEER
        route = addresses.probe(master, "master", "start mooncake_master, or set MOONCAKE_MASTER")
        addresses.probe(metadata, "metadata server", "start it, or set MOONCAKE_METADATA_SERVER=P2PHANDSHAKE")
        host, port = addresses.split(self.local_hostname or route or socket.gethostname())
        devices = self.devices or ()
        if devices and self.rank is not None and self.rank >= 0:
            devices = (devices[self.rank % len(devices)],)
        piece_bytes = (self.max_mr_size or _LARGEST_REGISTRATION) // _PAGE * _PAGE
        arguments = {
            # Two processes cannot share a port, so the one that holds a segment, which others connect to, gets it.
            "local_hostname": addresses.join(host, port) if port and segment_bytes else host,
            "metadata_server": metadata,
            "global_segment_size": segment_bytes,
            "local_buffer_size": 0 if segment_bytes else min(self.local_buffer_size or _LOCAL_BUFFER, piece_bytes),
            "protocol": self.protocol or ("rdma" if devices or any(Path("/sys/class/infiniband").glob("*")) else "tcp"),
            "rdma_devices": ",".join(devices),
            "master_server_addr": master,
            "tenant_id": self.tenant_id or "default",
        }
        defaults = {"MC_LOG_LEVEL": "ERROR", "MC_TCP_BIND_ADDRESS": host} | (
            {"MC_USE_IPV6": "1"} if ":" in host else {}
        )
        variables = {name: os.environ.get(name) or value for name, value in defaults.items()} | {
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # if this queue overflows, the client hangs for good
            "MC_MAX_MR_SIZE": str(piece_bytes),
            "MOONCAKE_STORE_CHECKSUM": "0",  # each object has our checksum, and Mooncake's is slow
        }
        return Setup(arguments, variables, piece_bytes)

    def _from_file(self, path: Path, variable: str) -> dict[str, object]:
        where, text = f"{variable} names {str(path)!r}", read_config_file(path, variable)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{where}, which is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ConfigError(
                f'{where}, which must hold a JSON object such as {{"master_server_address": "host:50051"}}'
            )
        given = {key: value for key, value in content.items() if value is not None and str(value).strip()}
        found = {}
        for field, (keys, parse) in _IN_FILE.items():
            if getattr(self, field) is None and (key := next((key for key in keys if key in given), None)):
                try:
                    found[field] = parse(given[key])
                except ValueError as error:
                    raise ConfigError(printable(f"{where}, whose {key}={given[key]!r} is not valid: {error}")) from None
        if not self.master and "master" not in found:
            other = "is for Mooncake's point-to-point transfer engine and " if "prefill_url" in content else ""
            raise ConfigError(
                f"{where}, which {other}names no master: add master_server_address, or set MOONCAKE_MASTER"
            )
        return found
