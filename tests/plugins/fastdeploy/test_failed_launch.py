"""An error in any process of a launch ends all of them, with its message on the console."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.plugins.fastdeploy.engine import main_process, python, refusal, server
from tests.support import eventually

MOONCAKE = ("--kvcache-storage-backend", "mooncake")
LOST = "KVC_BACKEND names 'lost'"
LINE = re.compile(r"(INFO|WARNING|ERROR) +\d{4}-\d\d-\d\d [\d:,]+ \d+ +\w+\.py\[line:\d+\] ")


@pytest.fixture(autouse=True)
def nothing_is_left_running(model):
    """Finds the launch's processes by the log folder in their environment."""

    def running():
        found = []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                found += [file.parent.name] * (f"FD_LOG_DIR={model.parent}/".encode() in file.read_bytes())
        return found

    yield
    eventually(lambda: not running())


@pytest.fixture
def at_start(monkeypatch, tmp_path):
    """Gives a function that has code run first in each process of the launch."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "sitecustomize.py").write_text


def test_a_store_that_is_down(model, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("KVC_BACKEND", "mooncake")
        monkeypatch.setenv("MOONCAKE_MASTER_SERVER_ADDR", f"127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("MOONCAKE_METADATA_SERVER", "P2PHANDSHAKE")
        monkeypatch.setenv("MOONCAKE_PROTOCOL", "tcp")
        assert "the mooncake backend is unavailable" in refusal(main_process(model, *MOONCAKE))


def test_an_index_of_weights_that_cannot_be_read(model):
    (model / "model.safetensors").unlink()
    (model / "model.safetensors.index.json").write_text("{")
    assert "is not an index of weights" in refusal(main_process(model, *MOONCAKE, "--tensor-parallel-size", 2))


def test_a_transfer_process_that_exits_with_status_zero(model, at_start):
    at_start("import os, sys; 'cache_transfer_manager' in sys.orig_argv[1] and os._exit(0)")
    assert "a cache process of FastDeploy ended as it started: exit status 0" in refusal(main_process(model, *MOONCAKE))


def test_a_dependency_of_the_plugin_that_is_missing(model, at_start):
    at_start("import sys; sys.modules['pydantic_settings'] = None")
    assert "pydantic_settings" in refusal(main_process(model, *MOONCAKE))


@pytest.mark.parametrize("first", ["", "touch loaded;"], ids=["before it has loaded the model", "afterwards"])
def test_a_worker_that_dies(model, monkeypatch, at_start, first):
    at_start("import sys, time; 'cache_transfer_manager' in sys.orig_argv[1] and time.sleep(600)")
    monkeypatch.setenv("STAND_IN_WORKER", f"{first} echo MemoryError: no room; exit 1")
    said = refusal(main_process(model, *MOONCAKE))
    assert re.search(r"a worker of FastDeploy ended as it started: MemoryError: no room \(see \S+/workerlog\.0\)", said)


def test_a_worker_is_not_blamed_for_an_earlier_launchs_error(model, monkeypatch):
    model.with_name("log").mkdir()
    (model.with_name("log") / "workerlog.0").write_text("MemoryError: no room\n")
    monkeypatch.setenv("STAND_IN_WORKER", "exit 3")
    assert "a worker of FastDeploy ended as it started: exit status 3" in refusal(main_process(model, *MOONCAKE))


def test_the_first_data_parallel_rank_does_not_wait_for_the_others_or_leave_its_workers(model, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "lost")
    monkeypatch.setenv("STAND_IN_WORKER", "touch loaded; sleep 600")
    assert LOST in refusal(main_process(model, *MOONCAKE, "--data-parallel-size", 2))


def test_another_data_parallel_rank(model, monkeypatch):
    monkeypatch.setenv("STAND_IN_OTHER_BACKEND", "lost")
    assert LOST in refusal(main_process(model, *MOONCAKE, "--data-parallel-size", 2))


@pytest.mark.parametrize(("variable", "message"), [("KVC_BACKEND", LOST), ("KVC_DRAM_SIZE", "KVC_DRAM_SIZE='lost'")])
def test_an_engine_in_a_process_of_its_own(model, monkeypatch, variable, message):
    monkeypatch.setenv("FD_ENABLE_ASYNC_LLM", "1")
    monkeypatch.setenv(variable, "lost")
    said = refusal(main_process(model, code=f"serve({str(model)!r}, 'mooncake')"))
    assert message in said
    assert LINE.match(said)


def test_one_of_several_servers(model, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "lost")
    monkeypatch.setenv("FD_LOG_DIR", str(model.parent / "log"))
    (model.parent / "log").mkdir()
    launcher = ("-m", "fastdeploy.entrypoints.openai.multi_api_server", "--args", "--model", model, *MOONCAKE)
    assert LOST in refusal(python(*launcher, stderr=subprocess.PIPE))


def test_a_program_can_catch_the_error_and_start_again(model):
    code = f"""import os, kvconnector
os.environ["KVC_BACKEND"] = "lost"
try:
    serve({str(model)!r}, "mooncake")
except kvconnector.ConfigError:
    del os.environ["KVC_BACKEND"]
    serve({str(model)!r}, "mooncake")"""
    with server(model, code=code) as call:
        assert call("generate", prompt=[1]) == 0


def test_log_lines_have_fastdeploys_format_and_come_once_in_each_place(model, monkeypatch):
    monkeypatch.setenv("KVC_AUDIT", "0.5")
    with main_process(model, *MOONCAKE) as process:
        _, console = process.communicate(timeout=120)
    logs = model.with_name("log")
    eventually(lambda: "is serving" in (logs / "console.log").read_text())
    ignored, serving, opened = "KVC_AUDIT is ignored", "kvconnector is serving", "kvconnector: storing KV in local"
    for text, expected in (
        (console, [ignored]),
        ((logs / "launch_cache_transfer_manager_0.log").read_text(), [opened, serving]),
        ((logs / "console.log").read_text(), [ignored, opened, serving]),
    ):
        assert all(map(LINE.match, text.splitlines()))
        assert [text.count(words) for words in expected] == [1] * len(expected)
        assert text.count("WARNING") == (ignored in expected)
