"""Every architecture and every kind of cache group is served or refused by name, as docs/vllm-models.md says."""

import json
import os
import re
import subprocess
import sys

from vllm.v1 import kv_cache_interface

from kvconnector_vllm.common import groups
from tests.plugins.vllm.interface.rig import PATIENCE
from tests.support import ROOT


def section(heading):
    return (ROOT / "docs/vllm-models.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def names(text):
    return re.findall(r"`(\w+)`", text)


def test_each_architecture_that_builds_without_a_gpu_is_served_or_refused_as_documented(store, tmp_path):
    settings = {"KVC_DRAM_SIZE": "256MB", "KVC_DISK_SIZE": "0", "KVC_TIMEOUT": str(PATIENCE)}
    environment = os.environ | settings | {"KVC_DECLINE_SLOW_HITS": "off", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.plugins.vllm.interface.families", str(tmp_path / "results.json")]
    subprocess.run(command, cwd=ROOT, env=environment | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert sorted(name for name, result in results.items() if result == "served") == sorted(names(section("Served")))
    refused = {name: result for name, result in results.items() if result != "served"}
    documented = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", section("Refused"), re.MULTILINE))
    assert refused.keys() == documented.keys()
    for name, reason in documented.items():
        assert f"does not support {reason.replace('`', '').lower()}" in refused[name].lower()


def test_each_kind_of_cache_group_that_vllm_defines_is_documented():
    defined = {name for name, value in vars(kv_cache_interface).items() if is_spec(value)}
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", section("Kinds of cache group"), re.MULTILINE)
    documented = {name: text != "Refused" for kinds, text in rows for name in names(kinds)}
    assert documented == {name: name in groups.KINDS for name in defined}


def is_spec(value):
    """Leave out the base classes, and the one that only holds other specs."""
    abstract = kv_cache_interface.KVCacheSpec, kv_cache_interface.AttentionSpec
    return (
        isinstance(value, type)
        and issubclass(value, kv_cache_interface.KVCacheSpec)
        and value not in (*abstract, kv_cache_interface.UniformTypeKVCacheSpecs)
    )
