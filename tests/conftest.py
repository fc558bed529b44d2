"""Keeps every test away from the user's own settings and stores, and gives its calls ample time."""

import gc
import os
import shutil
import tempfile
import time
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's spinning threads crawl on a busy machine

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """A full collection over all that torch and the engines import stops every thread for a second or more."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    """Points `local` at fresh folders, through the environment so that child processes follow. Gives both."""
    for name in list(os.environ):
        if name.startswith(("KVC_", "AS_", "MOONCAKE_")) or name == "ENABLE_EP_DP_IN_FD":
            monkeypatch.delenv(name)
    folders = {"dram": Path(tempfile.mkdtemp(prefix="kvconnector-test-", dir="/dev/shm")), "disk": tmp_path / "disk"}
    monkeypatch.setenv("KVC_DRAM_DIR", str(folders["dram"]))
    monkeypatch.setenv("KVC_DISK_DIR", str(folders["disk"]))
    monkeypatch.setenv("KVC_TIMEOUT", "120")  # by default a lookup gets one second, which a busy machine can miss
    yield folders
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def fast_forward(monkeypatch):
    """Gives a function that moves the clock on, so that a deadline passes just when a call is where the test wants it.

    The connector's own alarm still has to end the call.
    """

    def fast_forward(connector, seconds):
        before = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: before() + seconds)
        connector._session._runner.alarm.set(0, lambda: None)  # wakes it to look at the clock

    return fast_forward
