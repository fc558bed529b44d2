"""Keeps every test away from the user's own settings and stores."""

import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's spinning threads crawl on a busy machine

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    """Points `local` at fresh folders, through the environment so that child processes follow. Gives both."""
    for name in list(os.environ):
        if name.startswith(("KVC_", "AS_", "MOONCAKE_")) or name == "ENABLE_EP_DP_IN_FD":
            monkeypatch.delenv(name)
    folders = {"dram": Path(tempfile.mkdtemp(prefix="kvconnector-test-", dir="/dev/shm")), "disk": tmp_path / "disk"}
    monkeypatch.setenv("KVC_DRAM_DIR", str(folders["dram"]))
    monkeypatch.setenv("KVC_DISK_DIR", str(folders["disk"]))
    yield folders
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)
