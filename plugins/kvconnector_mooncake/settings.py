"""The Mooncake settings in force for one process, and the arguments that its clients are started with."""

import functools
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, PrivateAttr
from pydantic_settings import SettingsConfigDict

from kvconnector import ConfigError
from kvconnector.backend import printable
from kvconnector.settings import EnvSettings, Settings
from kvconnector_mooncake import addresses, names, this_host
from kvconnector_mooncake.resolution import Resolution

logger = logging.getLogger("kvconnector")

_LOCAL_BUFFER = 16 << 20
_LARGEST_REGISTRATION = 4 << 30
_PAGE = 4096
_RDMA_NICS = Path("/sys/class/infiniband")
_ENABLE_SOFT_PIN = 1  # Mooncake's SoftPinAction.ENABLE


def _field(name: str, default: object = None) -> Any:
    return Field(default=default, validation_alias=AliasChoices(*names.SETTINGS[name].variables))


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
    """Made by `read`, with the NICs and the segment size of this one process. None means that nothing gives a value."""

    model_config = SettingsConfigDict(env_prefix="MOONCAKE_", validate_default=False)

    config_path: str | None = None
    sglang_config_path: str | None = Field(default=None, validation_alias=names.SGLANG_FILE_VARIABLE)
    master: str | None = _field("master")
    master_metrics_host: str | None = _field("master_metrics_host")
    master_metrics_port: int | None = _field("master_metrics_port")
    metadata_server: str | None = _field("metadata_server")
    devices: tuple[str, ...] | None = _field("devices")
    local_hostname: str | None = _field("local_hostname")
    protocol: str | None = _field("protocol")
    global_segment_size: int | None = _field("global_segment_size")
    local_buffer_size: int | None = _field("local_buffer_size")
    standalone: bool = _field("standalone", False)
    tenant_id: str | None = _field("tenant_id")
    replica_num: int = _field("replica_num", 1)
    preferred_segment: str | None = _field("preferred_segment")
    with_soft_pin: bool = _field("with_soft_pin", False)
    with_hard_pin: bool = _field("with_hard_pin", False)
    check_server: bool = _field("check_server", False)
    enable_ssd_offload: bool = _field("enable_ssd_offload", False)
    ssd_offload_path: str | None = _field("ssd_offload_path")
    max_mr_size: int | None = _field("max_mr_size")
    rank: int | None = _field("rank")

    _origins: dict[str, tuple[str, str]] = PrivateAttr(default_factory=dict)  # each field's name and source, for doctor
    _engine: str | None = PrivateAttr(default=None)
    _worker: str = PrivateAttr(default="")

    @classmethod
    def read(cls, core: Settings) -> "MooncakeSettings":
        """Read the variables, the JSON file and the extra config as the engine would, and name what has no effect."""
        engine = core.engine
        found = Resolution(core, engine)
        files = {"config_path": names.FILE_VARIABLE, "sglang_config_path": names.SGLANG_FILE_VARIABLE}
        given = found.sources.variables
        paths: dict[str, Any] = {field: given[name].value for field, name in files.items() if name in given}
        settings = cls.model_construct(**paths, **found.values)
        settings._engine, settings._worker = found.engine, engine.worker if engine else ""
        for field, setting in names.SETTINGS.items():
            chosen = found.chosen.get(field)
            name = chosen.name if chosen and not chosen.where else setting.variables[0]
            settings._origins[field] = name, chosen.source if chosen else "default"
        if (not engine or engine.rank == 0) and (unused := tuple(found.unused())):
            _warn_unused(unused)
        return settings

    @property
    def awaits_pool(self) -> bool:
        """Whether to wait for the pool at start. Only an engine's worker does, and never a command."""
        return self.check_server and bool(self._worker)

    def replicate_config(self) -> dict[str, Any]:
        """Return the attributes to set on Mooncake's `ReplicateConfig` for every put, with numbers for enums."""
        optional = {
            "preferred_segment": self.preferred_segment,
            "soft_pin_action": self.with_soft_pin and _ENABLE_SOFT_PIN,
            "with_hard_pin": self.with_hard_pin,
        }
        return {"replica_num": self.replica_num} | {name: value for name, value in optional.items() if value}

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
        host = this_host.choose(
            self.local_hostname,
            route,
            is_peer_to_peer=metadata == addresses.PEER_TO_PEER,
            avoid_loopback=self._engine in ("vllm", "fastdeploy"),  # their default is the machine's address
        )
        piece_bytes = (self.max_mr_size or _LARGEST_REGISTRATION) // _PAGE * _PAGE
        has_nic = self.devices or any(_RDMA_NICS.glob("*"))
        arguments = {
            # Two processes cannot share a port, so the one that holds a segment, which others connect to, gets it.
            "local_hostname": addresses.join(host.name, host.port) if host.port and segment_bytes else host.name,
            "metadata_server": metadata,
            "global_segment_size": segment_bytes,
            "local_buffer_size": 0 if segment_bytes else min(self.local_buffer_size or _LOCAL_BUFFER, piece_bytes),
            "protocol": self.protocol or ("rdma" if has_nic else "tcp"),
            "rdma_devices": ",".join(self.devices or ()),
            "master_server_addr": master,
            "tenant_id": self.tenant_id or "default",
        }
        if segment_bytes and self.enable_ssd_offload and self._worker:
            arguments |= self._offload()
        defaults = {
            "MC_LOG_LEVEL": "ERROR",
            "MC_TCP_BIND_ADDRESS": host.published,
            "MC_USE_IPV6": "1" if ":" in host.name else None,
        }
        variables = {name: os.environ.get(name) or value for name, value in defaults.items() if value} | {
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # if this queue overflows, the client hangs for good
            "MC_MAX_MR_SIZE": str(piece_bytes),
            "MOONCAKE_STORE_CHECKSUM": "0",  # each object has our checksum, and Mooncake's is slow
        }
        return Setup(arguments, variables, piece_bytes)

    def _offload(self) -> dict[str, Any]:
        """Return the arguments for an SSD behind the segment. Two holders in one folder would overwrite each other."""
        if not self.ssd_offload_path:
            return {"enable_ssd_offload": True}
        folder = Path(self.ssd_offload_path, self._worker)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"ssd_offload_path needs the folder {str(folder)!r}, which cannot be made ({error.strerror})"
            ) from None
        return {"enable_ssd_offload": True, "ssd_offload_path": str(folder)}


@functools.cache
def _warn_unused(unused: tuple[str, ...]) -> None:
    logger.warning(
        "these Mooncake settings have no effect: %s; remove them, unless another program reads them",
        printable(", ".join(unused)),
    )
