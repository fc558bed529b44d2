"""examples/backends.py, run as a user would."""

import subprocess
import sys

import pytest

from tests.support import ROOT, run
from tests.test_docs import examples


def example(*flags):
    command = [sys.executable, ROOT / "examples/backends.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize(
    ("backend", "flags"), [("local", []), ("attentionstore", []), ("mooncake", ["--throwaway-mooncake"])]
)
def test_only_the_backends_name_changes(backend, flags, monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", backend)
    monkeypatch.setenv("KVC_TIMEOUT", "60")
    finished = example(*flags)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for line in (
        f"KVC_BACKEND='{backend}'",
        f"storing KV in {backend}",
        "100 tokens make 6 blocks of 16; 4 are left over",
        "Lookup before saving: 0 blocks",
        "Lookup: 6 blocks",
        "The loaded blocks equal the saved ones.",
    ):
        assert line in finished.stdout


def test_a_throwaway_mooncake_is_used_when_the_backend_is_left_empty(monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "")
    monkeypatch.setenv("KVC_TIMEOUT", "60")
    assert "by_tier={'mooncake': 6}" in example("--throwaway-mooncake").stdout


def test_a_wrong_setting_is_one_line(monkeypatch):
    monkeypatch.setenv("KVC_BACKEND", "mooncake")
    monkeypatch.setenv("MOONCAKE_MASTER", "host:port")
    finished = example()
    assert finished.returncode == 1
    assert finished.stderr.startswith("error: MOONCAKE_MASTER='host:port' is not valid")
    assert "Traceback" not in finished.stderr


def test_the_pages_example_gives_a_store_that_works():
    (code,) = examples("mooncake.md")
    assert run(code + "    print(Engine().connect().save(chain(2), [0, 1]).by_tier)") == "{'mooncake': 2}\n"
