"""Parses the value of each Mooncake setting. A parser raises a `ValueError` that says what is accepted."""

import json
import os
import re

from kvconnector.settings import parse_size
from kvconnector_mooncake import addresses

_MOST_REPLICAS = 64
_SWITCHES = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)


def parse_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip().isprintable():
        raise ValueError("use one line of text")
    return str(value).strip()


def parse_master(value: object) -> str:
    if "://" in (text := parse_text(value)):
        addresses.endpoints(text)
        return text
    host, port = addresses.split(text)
    return addresses.join(host, port or addresses.MASTER_PORT)


def parse_metadata(value: object) -> str:
    if (text := parse_text(value)).upper() == addresses.PEER_TO_PEER:
        return addresses.PEER_TO_PEER
    if ":" not in text:
        raise ValueError("use P2PHANDSHAKE, or an address such as http://host:8080/metadata or etcd://host:2379")
    addresses.endpoints(text)
    return text


def parse_host(value: object) -> str:
    addresses.split(text := parse_text(value))
    return text


def parse_bare_host(value: object) -> str:
    host, port = addresses.split(parse_text(value))
    if port:
        raise ValueError("use a host alone, and put the port in MOONCAKE_MASTER_METRICS_PORT")
    return host


def parse_port(value: object) -> int:
    if not re.fullmatch("[0-9]{1,5}", text := parse_text(value)) or not 0 < int(text) < 1 << 16:
        raise ValueError("use a port from 1 to 65535")
    return int(text)


def parse_protocol(value: object) -> str:
    if not re.fullmatch("[a-z][a-z0-9_]*", name := parse_text(value).lower()):
        raise ValueError("use the name of one of Mooncake's transports, such as tcp, rdma, efa or ascend")
    return name


def parse_devices(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else parse_text(value).split(",")
    names = tuple(name for name in map(parse_text, listed) if name and name.lower() != "auto-discovery")
    if not all(re.fullmatch(r"[\w.:-]+", name) for name in names):
        raise ValueError("use auto-discovery, or NICs with commas between them, such as mlx5_0,mlx5_1")
    return names


def parse_registration(value: object) -> int:
    if 0 < (size := parse_size(value)) < 1 << 20:
        raise ValueError("use 0 for the default, or a size of at least 1 MiB")
    return size


def parse_nics(value: object) -> tuple[str, ...] | dict[str, tuple[str, ...]] | None:
    """Return a list of NICs, or SGLang's map from ranks to lists, or None for a map that is not JSON."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None  # SGLang's guide shows such a map, with bare keys, and SGLang then discovers the NICs
    if isinstance(value, dict):
        return {str(rank): parse_devices(names) for rank, names in value.items()}
    return parse_devices(value)


def parse_switch(value: object) -> bool:
    if (switch := _SWITCHES.get(str(value).strip().lower())) is None:
        raise ValueError("use true or false")
    return switch


def parse_standalone(value: object) -> bool:
    """Parse vLLM's `mode`, or SGLang's `standalone_storage`."""
    return value == "standalone-store" or _SWITCHES.get(str(value).strip().lower(), False)


def parse_replicas(value: object) -> int:
    if not re.fullmatch("[0-9]{1,2}", text := parse_text(value)) or not 0 < int(text) <= _MOST_REPLICAS:
        raise ValueError(f"use a number of copies from 1 to {_MOST_REPLICAS}")
    return int(text)


def parse_rank(value: object) -> int:
    if not re.fullmatch("-1|[0-9]{1,9}", text := parse_text(value)):  # launchers write -1 for none
        raise ValueError("use a rank, counted from 0")
    return int(text)


def parse_folder(value: object) -> str:
    return os.path.abspath(parse_text(value))


def is_off(value: object) -> bool:
    return _SWITCHES.get(str(value).strip().lower()) is False
