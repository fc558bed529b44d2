"""examples/example_backend, installed as the separate package it is, against a real server."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import redis

import kvconnector as kvc
from kvconnector.testing import BackendConformance
from tests.cli import put
from tests.cli.conftest import cli
from tests.support import ROOT, Engine, chain, eventually

__all__ = ["cli"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("valkey")
    source = shutil.copytree(ROOT / "examples/example_backend", folder / "source")  # building litters its folder
    options = ["--quiet", "--offline", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *options, "--target", folder / "site", source], check=True
    )
    return folder / "site"


@pytest.fixture
def server(installed, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = shutil.which("valkey-server") or "redis-server"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "hunter2"]
    url = f"redis://:hunter2@127.0.0.1:{port}"
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setenv("VALKEY_URL", url)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process, redis.from_url(url) as client:

        def answers():
            with suppress(redis.ConnectionError):
                return client.ping()

        try:
            eventually(answers)
            process.client = client
            yield process
        finally:
            process.kill()


@pytest.mark.usefixtures("server")
class TestExample(BackendConformance):
    backend = "example"

    @pytest.fixture
    def damage(self, server):
        return lambda: [server.client.setrange(name, 0, b"damage") for name in set(server.client.scan_iter())]

    @pytest.fixture
    def outage(self, server):
        @contextmanager
        def paused():
            server.send_signal(signal.SIGSTOP)
            os.waitpid(server.pid, os.WUNTRACED)
            try:
                yield
            finally:
                server.send_signal(signal.SIGCONT)

        return paused


def test_the_backend_is_found_only_through_its_entry_point():
    with pytest.raises(kvc.ConfigError, match="'example', which is not installed"):
        Engine().connect(backend="example")


def test_a_server_without_room_is_full(server):
    engine = Engine()
    with engine.connect(backend="example", timeout=60) as connector:
        assert not server.client.keys(), "warm-up left something behind"
        server.client.config_set("maxmemory", 1)
        assert engine.save(connector, chain(3)).reason == "full"


def test_commands_count_and_verify_more_blocks_than_one_scan_gives(cli, server, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "example")
    put(chain(2500), engine=Engine(2500, 1, 100))
    put(chain(3), namespace="other")
    report = cli("stats", "--json").json
    assert [(row["tier"], row["blocks"], row["bytes"]) for row in report["tiers"]] == [("example", 2500, 2500 * 116)]
    assert [row["model"] for row in report["identities"]] == ["llama"]
    victim = next(name for name in server.client.scan_iter() if server.client.strlen(name) == 116)
    server.client.setrange(victim, 0, b"damage")
    assert cli("verify").fails_with("1 bad block,")
    assert (cli("verify", "--drop").status, server.client.exists(victim)) == (0, 0)


def test_an_absent_server_is_named_without_its_password(server):
    server.kill()
    server.wait()
    with pytest.raises(kvc.BackendUnavailable, match=r"127\.0\.0\.1") as caught:
        Engine().connect(backend="example")
    assert "hunter2" not in str(caught.value)
