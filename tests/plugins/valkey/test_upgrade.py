"""Whoever installed the first release's example keeps it, and the built-in backend reads what it stored."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kvconnector as kvc
from kvconnector.backend import registry
from kvconnector_redis import ValkeyBackend
from tests.cli import held, put
from tests.release.conftest import release
from tests.support import Engine, chain
from tests.testing.entry_points import register

__all__ = ["release"]

WRITER = """
import kvconnector as kvc, numpy as np
for size in (3000, 5 << 20):
    memory = np.random.default_rng(size).integers(256, size=(3, size), dtype=np.uint8)
    cache = kvc.PagedCache.from_addresses([(memory.ctypes.data, size, size)], 16, num_blocks=3, dtype="uint8")
    with kvc.connect(kvc.ModelIdentity("test weights"), cache) as connector:
        assert connector.save(kvc.Prefix.from_tokens(range(48), 16), range(3)).blocks == 3
print(kvc.__file__)
"""


@pytest.fixture(scope="module")
def example(release, tmp_path_factory):
    """The folder in which the release's example is installed."""
    site = tmp_path_factory.mktemp("example")
    options = ["--quiet", "--offline", "--no-cache", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    source = release.source / "examples/valkey_backend"
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, "--target", site, source], check=True)
    return site


@pytest.fixture
def redis_url(server, monkeypatch):
    monkeypatch.setenv("VALKEY_URL", server.url.replace("valkey:", "redis:"))


def test_all_that_the_example_stored_loads_in_pieces_of_under_4_mb(release, example, server, redis_url, cli, tmp_path):
    variables = os.environ | {"PYTHONPATH": f"{release.site}:{example}"}
    printed = subprocess.check_output([sys.executable, "-c", WRITER], env=variables, cwd=tmp_path, text=True)
    assert printed.startswith(str(release.site))
    stored = set(server.names())
    server.client.config_set("commandlog-reply-larger-than", 4_000_000)
    server.client.execute_command("COMMANDLOG", "RESET", "large-reply")
    for size in (3000, 5 << 20):
        with (engine := Engine(3, 1, size)).connect() as connector:
            assert (connector.lookup(chain(4)), connector.load(chain(3), range(3)).blocks) == (3, 3)
            assert np.array_equal(
                engine.memory[0], np.random.default_rng(size).integers(256, size=(3, size), dtype="B")
            )
            assert connector.save(chain(3), range(3)).blocks == 3
    assert not any("{" in name for name in server.names()), "a block was written again"
    assert [row["blocks"] for row in cli("stats", "--json").json["tiers"]] == [len(stored)]
    assert (cli("verify").status, server.client.execute_command("COMMANDLOG", "LEN", "large-reply")) == (0, 0)


def test_the_installed_example_stays_the_valkey_backend(example, redis_url, cli, monkeypatch):
    monkeypatch.syspath_prepend(example)
    assert registry.backend_class("valkey").__module__ == "kvconnector_valkey"
    assert registry.backend_class("redis") is ValkeyBackend
    put(chain(3), backend="redis")
    assert held(chain(3)) == 3
    report = cli("doctor", "--json").json
    assert [row["version"] for row in report["backends"] if row["name"] == "valkey"] == ["0.1.0"]
    assert [trip["tier"] for trip in report["round_trips"]] == ["valkey"]
    assert [problem for problem in report["problems"] if problem["severity"] == "error"] == []


@pytest.mark.parametrize("name", ["files", "s3", "valkey", "Redis"])
def test_another_packages_backend_beats_a_new_built_in_one(name, tmp_path, monkeypatch):
    register(tmp_path, {name: "kvconnector.keyvalue:KeyValueBackend"})
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert registry.backend_class(name.lower()).__name__ == "KeyValueBackend"


@pytest.mark.parametrize("name", ["local", "mooncake", "attentionstore", "valkey"])
def test_other_claims_to_one_name_still_conflict(name, example, tmp_path, monkeypatch):
    register(tmp_path, {name: "kvconnector.keyvalue:KeyValueBackend"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(example)
    with pytest.raises(kvc.ConfigError, match="both claim: uninstall one") as caught:
        registry.backend_class(name)
    assert "kvconnector_redis" not in str(caught.value)
