"""Real Mooncake Stores, in a network namespace of their own where one can be made."""

import ctypes
import subprocess
from contextlib import ExitStack

import pytest

from kvconnector_mooncake import throwaway_cluster
from tests.support import raise_time_floors

CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="package", autouse=True)
def private_network():
    """Every Mooncake client listens on all interfaces. This moves the main thread, and so all that it starts."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            yield
            return
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


@pytest.fixture
def start_cluster(store, monkeypatch):
    """Gives a function that starts a cluster and points the environment at it."""
    raise_time_floors(monkeypatch.setattr)
    with ExitStack() as stack:

        def start(segment_size="512MB", *master_flags):
            cluster = stack.enter_context(throwaway_cluster(segment_size, master_flags=master_flags))
            for name, value in {**cluster.environment, "KVC_BACKEND": "mooncake", "KVC_TIMEOUT": "60"}.items():
                monkeypatch.setenv(name, value)
            return cluster

        yield start


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()
