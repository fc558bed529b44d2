"""Helps the engines' suites to compare their own Mooncake connectors' settings with ours. Nothing here connects."""

import json
import os
import re
import sys
from types import SimpleNamespace

import pytest

from kvconnector.settings import Settings
from kvconnector_mooncake import addresses, settings
from tests.support import ROOT

ARGUMENTS = (
    "local_hostname",
    "metadata_server",
    "global_segment_size",
    "local_buffer_size",
    "protocol",
    "rdma_devices",
    "master_server_addr",
)


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Puts a recorder in place of Mooncake's client, on a machine with an RDMA NIC. Gives the calls of `setup`."""
    calls = []

    class Recorder:
        def setup(self, *arguments, **more):
            calls.append(dict(zip(ARGUMENTS, arguments, strict=False)) | {"tenant_id": "default"} | more)
            return 0

    module = SimpleNamespace(MooncakeDistributedStore=Recorder, ReplicateConfig=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "mooncake.store", module)
    monkeypatch.setattr(addresses, "probe", lambda *_: "127.0.0.1")
    (tmp_path / "infiniband/mlx5_0").mkdir(parents=True)
    monkeypatch.setattr(settings, "_RDMA_NICS", tmp_path / "infiniband")
    monkeypatch.delenv("LOCAL_HOSTNAME", raising=False)
    return calls


def some(chooser, values, share=0.5):
    return {name: value for name, value in values.items() if chooser.random() < share}


def give(monkeypatch, variables, file=None, path=None, variable="MOONCAKE_CONFIG_PATH"):
    if file is not None:
        path.write_text(json.dumps(file))
        monkeypatch.setenv(variable, os.fspath(path))
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def ours(**keywords):
    """The settings for these keywords of `connect`, and the arguments of the worker's holder and client as one."""
    found = settings.MooncakeSettings.read(Settings.load(**keywords))
    buffer = {"local_buffer_size": found.setup(0).arguments["local_buffer_size"]}
    return found, found.setup(found.global_segment_size).arguments | buffer


def documented(engine):
    """The names in the engine's column of the table."""
    page = (ROOT / "docs/mooncake-settings.md").read_text().partition("## Keys and variables")[2].partition("\n## ")[0]
    header, _, *rows = (line.split("|") for line in page.splitlines() if line.startswith("|"))
    column = header.index(f" {engine} ")
    return {name for row in rows for name in re.findall(r"`(\w+)`", row[column])}


def names_read_by(files):
    """The keys that these sources take from a config, and the variables that they take from the environment."""
    text = "".join(path.read_text() for path in files)
    patterns = (
        r"""(?:config|overrides)(?:\.get\(|\.pop\(|\[)\s*["'](\w+)["']""",
        r"""["'](\w+)["']\s+(?:not )?in \w*config\b""",
        r"""(?:getenv\(|environ\.get\(|environ\[)\s*["'](\w+)["']""",
        r"\benvs\.([A-Z][A-Z0-9_]+)",
    )
    return {name for pattern in patterns for name in re.findall(pattern, text)}
