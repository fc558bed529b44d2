"""Whatever is typed, settings are read or refused with a one-line ConfigError that names their source."""

import json
import os
from collections import Counter

import pytest

from kvconnector import ConfigError
from kvconnector.settings import Settings
from kvconnector_mooncake.settings import MooncakeSettings
from tests.fuzz import given, mutate, rounds

VARIABLES = {
    "KVC_BACKEND": "local,mooncake",
    "KVC_NAMESPACE": "tenant",
    "KVC_DRAM_SIZE": "1.5 GiB",
    "KVC_DISK_DIR": "~/cache",
    "KVC_TIMEOUT": "2.5",
    "KVC_THREADS": "4",
    "KVC_ROLE": "Decode",
    "KVC_RANK": "3",
    "KVC_CACHE_OUTPUT": "off",
    "KVC_WEIGHTS_VERSION": "v2",
    "MOONCAKE_MASTER": "etcd://one:2379;[::1]:2379",
    "MOONCAKE_METADATA_SERVER": "http://host:8080/metadata",
    "MOONCAKE_DEVICE": "mlx5_0,mlx5_1",
    "MOONCAKE_LOCAL_HOSTNAME": "[::1]:15000",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "4gb",
    "MC_MAX_MR_SIZE": "1048576",
    "LOCAL_RANK": "-1",
}
CONFIG = {
    "master_server_address": "host:50051",
    "metadata_server": "P2PHANDSHAKE",
    "device_name": ["mlx5_0"],
    "local_hostname": "host",
    "protocol": "tcp",
    "global_segment_size": 4294967296,
    "local_buffer_size": "16m",
    "tenant_id": "default",
}
ODD_TEXT = [
    *(bytes([byte]) for byte in b"\0\n\r\t\x1b\x7f\xff \"'\\#=$%~-+.,;:@/[]{}e_0"),
    *(text.encode() for text in ("\u0663", "\u00b2", "\u0130", "\ufeff", "\u2028", "nan", "1e999", "://", "export ")),
    *(b"${HOME}", b"${", b"\\ud800", b"\\u0000", b"\\x00", b"~nobody-at-all", b"9" * 5000, b"[" * 5000),
]
ODD_JSON = [None, True, -1, 0.5, 1e999, 10**40, "", "\0", "\ud800", [], [[]], [None], {}, {"a": 1}]


@pytest.fixture
def read():
    """Gives a function that reads both kinds of settings, and opens no store and no socket."""
    outcomes = Counter()

    def read(*sources):
        try:
            MooncakeSettings.read(Settings.load())
            outcomes["read"] += 1
        except ConfigError as error:
            outcomes["refused"] += 1
            assert str(error).isprintable()
            assert any(source in str(error) for source in sources)

    yield read
    assert min(outcomes["read"], outcomes["refused"]) > 0


def test_variables(monkeypatch, read):
    for chooser in rounds(200):
        name = chooser.choice([*VARIABLES, "KVC_ENV_FILE", "MOONCAKE_CONFIG_PATH"])
        value = mutate(chooser, VARIABLES.get(name, "/nonexistent/file").encode(), ODD_TEXT).replace(b"\0", b"")
        if name not in VARIABLES:
            value = b"/nonexistent/" + value.replace(b"..", b"")
        with monkeypatch.context() as patch, given(name, value):
            patch.setenv(name, os.fsdecode(value))
            read(name)


def test_the_env_file(monkeypatch, tmp_path, read):
    monkeypatch.setenv("KVC_ENV_FILE", str(path := tmp_path / "env"))
    monkeypatch.delenv("KVC_DISK_DIR")
    for chooser in rounds(200):
        lines = [
            f"{name}={quote}{VARIABLES[name]}{quote}\n"
            for name in chooser.sample(list(VARIABLES), 4)
            for quote in [chooser.choice(("", "'", '"'))]
        ]
        path.write_bytes(content := mutate(chooser, "".join(lines).encode(), ODD_TEXT))
        with given(content):
            read("KVC_", "MOONCAKE_", *VARIABLES)


def test_mooncakes_file(monkeypatch, tmp_path, read):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path := tmp_path / "mooncake.json"))
    for chooser in rounds(200):
        key = chooser.choice(list(CONFIG))
        odd = chooser.choice(
            (chooser.choice(ODD_JSON), os.fsdecode(mutate(chooser, str(CONFIG[key]).encode(), ODD_TEXT)))
        )
        content = json.dumps(CONFIG | {key: odd}).encode()
        path.write_bytes(content := mutate(chooser, content, ODD_TEXT) if chooser.random() < 0.3 else content)
        with given(content):
            read("MOONCAKE_CONFIG_PATH")
